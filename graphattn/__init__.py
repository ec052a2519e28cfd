"""Attention as two steps: build a graph of who hears whom, then pass messages along it."""

import importlib
import pathlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphattn.backends.choices import record_paths
    from graphattn.graphs.builders import KNN, Routed, TopK, register_builder
    from graphattn.graphs.graph import Graph
    from graphattn.interop.convert import convert
    from graphattn.layers.attention import GraphAttention
    from graphattn.models import create_model
    from graphattn.models.store import load, save
    from graphattn.operators import Operator, register_operator
    from graphattn.operators.primitives import attention, edge_scores, softmax_sum, weighted_sum
    from graphattn.tensors.caching import empty_cache
    from graphattn.training.api import train

__version__ = "0.1.0"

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
    "record_paths",
    "register_builder",
    "register_operator",
    "save",
    "softmax_sum",
    "train",
    "weighted_sum",
]

# Names load on first use, so that the command line and `graphattn.patterns` start without torch.
_HOMES = {
    "KNN": "graphs.builders",
    "Graph": "graphs.graph",
    "GraphAttention": "layers.attention",
    "Operator": "operators",
    "Routed": "graphs.builders",
    "TopK": "graphs.builders",
    "attention": "operators.primitives",
    "convert": "interop.convert",
    "create_model": "models",
    "edge_scores": "operators.primitives",
    "empty_cache": "tensors.caching",
    "load": "models.store",
    "record_paths": "backends.choices",
    "register_builder": "graphs.builders",
    "register_operator": "operators",
    "save": "models.store",
    "train": "training.api",
    "softmax_sum": "operators.primitives",
    "weighted_sum": "operators.primitives",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphattn' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"graphattn.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
