"""The three products of a block with the rows of its update nodes, `x`, and of its sensors, `y`.

Each is compiled once, on its own, and kernels call it by its address. So a kernel does not know
whether the lanes share their sensors (`shared_products`) or each has its own (`bundle_products`).
"""

import functools
from types import ModuleType
from typing import NamedTuple

from numba import types

from graphattn.core.backends.numba.blocks import Block, Rows
from graphattn.core.backends.numba.launch import address_of, caller
from graphattn.core.backends.numba.simd import MATRIX


class Products(NamedTuple):
    pair: int
    """`block[i, j] = scale · x[i]·y[j]`, where `x` fills whole strips."""
    mix: int
    """`x[i] = scale · Σⱼ block[i, j]·y[j]`."""
    scatter: int
    """`y[j] += scale · Σᵢ block[i, j]·x[i]`."""


class Frame(NamedTuple):
    """The size of the blocks at hand."""

    lanes: int
    sensors: int
    spare: Block
    """Room for a block with a sensor for each feature."""


ROWS = types.NamedUniTuple(MATRIX, 2, Rows)
_FRAME = types.NamedTuple([types.int64, types.int64, MATRIX], Frame)
_ARGUMENTS = (_FRAME, MATRIX, ROWS, ROWS, types.int64, types.float32)

product = caller(*_ARGUMENTS)
"""`product(address, frame, block, x, y, dim, scale)` runs one of the `Products`."""


@functools.cache
def products_of(module: ModuleType, backward: bool) -> Products:
    pair, mix = (address_of(function, *_ARGUMENTS) for function in (module.pair, module.mix))
    return Products(pair, mix, address_of(module.scatter, *_ARGUMENTS) if backward else 0)
