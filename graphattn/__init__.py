"""Attention as two steps: build a graph of who hears whom, then pass messages along it."""

import importlib
import pathlib
from typing import TYPE_CHECKING, Any

from graphattn.version import __version__ as __version__

if TYPE_CHECKING:
    from graphattn.core.backends.choices import record_paths
    from graphattn.core.graphs.builders import KNN, Routed, TopK, register_builder
    from graphattn.core.graphs.graph import Graph
    from graphattn.core.layers.attention import GraphAttention
    from graphattn.core.operators import Operator, register_operator
    from graphattn.core.operators.pooling import max_pool
    from graphattn.core.operators.primitives import (
        attention,
        edge_scores,
        softmax_sum,
        weighted_sum,
    )
    from graphattn.core.tensors.caching import empty_cache
    from graphattn.fronts.conversion.convert import convert
    from graphattn.fronts.sdpa import scaled_dot_product_attention
    from graphattn.vision.models import create_model
    from graphattn.vision.models.store import load, save
    from graphattn.vision.training.api import train

# `cli` and `patterns` are links to top-level folders, which git may have written as plain files.
if (_link := pathlib.Path(__file__).with_name("cli")).is_file():
    __path__.append(str(_link.parent.parent))

__all__ = [
    "KNN",
    "Graph",
    "GraphAttention",
    "Operator",
    "Routed",
    "TopK",
    "attention",
    "convert",
    "create_model",
    "edge_scores",
    "empty_cache",
    "load",
    "max_pool",
    "record_paths",
    "register_builder",
    "register_operator",
    "save",
    "scaled_dot_product_attention",
    "softmax_sum",
    "train",
    "weighted_sum",
]

# Names load on first use, so that the command line and `graphattn.patterns` start without torch.
_HOMES = {
    "KNN": "core.graphs.builders",
    "Graph": "core.graphs.graph",
    "GraphAttention": "core.layers.attention",
    "Operator": "core.operators",
    "Routed": "core.graphs.builders",
    "TopK": "core.graphs.builders",
    "attention": "core.operators.primitives",
    "convert": "fronts.conversion.convert",
    "create_model": "vision.models",
    "edge_scores": "core.operators.primitives",
    "empty_cache": "core.tensors.caching",
    "load": "vision.models.store",
    "max_pool": "core.operators.pooling",
    "record_paths": "core.backends.choices",
    "register_builder": "core.graphs.builders",
    "register_operator": "core.operators",
    "save": "vision.models.store",
    "scaled_dot_product_attention": "fronts.sdpa",
    "train": "vision.training.api",
    "softmax_sum": "core.operators.primitives",
    "weighted_sum": "core.operators.primitives",
}


def __getattr__(name: str) -> Any:
    if name == "training":
        return importlib.import_module("graphattn.training")
    if name not in _HOMES:
        raise AttributeError(f"module 'graphattn' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"graphattn.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
