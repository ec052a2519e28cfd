"""Importing DGL, whose last releases need some help beside a current torch."""

import functools
import importlib
import importlib.util
import os
import sys
import types
from typing import Any

from graphattn.core.tensors.private import constant
from graphattn.errors import InputError


@functools.cache
def _attempt() -> types.ModuleType | str:
    if importlib.util.find_spec("dgl") is None:
        return "DGL is not installed (`pip install dgl`; it has wheels up to Python 3.12)"
    os.environ.setdefault("DGLBACKEND", "pytorch")  # or DGL prints, and writes to the home folder
    # DGL 2 imports GraphBolt, which is built for one torch version and serves only dgl.distributed.
    sys.modules.setdefault("dgl.graphbolt", types.ModuleType("dgl.graphbolt"))
    try:
        return importlib.import_module("dgl")
    except Exception as error:
        return f"DGL is installed but does not import ({type(error).__name__}: {error})"


@constant
def dgl_problem() -> str | None:
    """Why DGL cannot be used, or None."""
    outcome = _attempt()
    return outcome if isinstance(outcome, str) else None


def import_dgl() -> Any:
    if isinstance(outcome := _attempt(), str):
        raise InputError(outcome)
    return outcome
