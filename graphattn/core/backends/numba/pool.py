"""Reusing the memory of large results.

The system hands out a large tensor as untouched pages, and faulting those in can take longer than
the kernel that fills them. So a result's memory comes back here when the result is freed.
"""

import collections
import contextlib
import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphattn.core.backends import fused
from graphattn.core.tensors.caching import EMPTIERS
from graphattn.core.tensors.private import is_profiling

LEAST_BYTES = 2**20
MOST_IDLE_BYTES = 2**29
_LINE = 64

# Each use is one atomic step with no lock, since a result may be freed in any thread at any time.
_idle: collections.deque[tuple[int, object, NDArray[np.uint8]]] = collections.deque()
EMPTIERS.append(_idle.clear)


def new_features(*shape: int) -> Tensor:
    """`fused.new_features` in float32."""
    return new_strided(shape, fused.row_strides(shape))


def new_floats(*shape: int) -> Tensor:
    """An empty, contiguous tensor."""
    return new_strided(shape, dense_strides(shape))


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def new_strided(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """From idle memory if there is some of about that size."""
    size = 4 * math.prod(shape)
    if not LEAST_BYTES <= size <= MOST_IDLE_BYTES or is_profiling():  # it sees only torch's memory
        return torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")
    block = _take(size)
    array: NDArray[np.float32] = np.ndarray(
        shape, np.float32, block, -block.ctypes.data % _LINE, [4 * stride for stride in strides]
    )
    weakref.finalize(array, _give_back, block).atexit = False
    return torch.from_numpy(array)


def _take(size: int) -> NDArray[np.uint8]:
    """The smallest block that fits, or a new one in place of one that is a little too small.

    So inputs of ever new lengths leave a few blocks for each doubling of size, and no more.
    """
    near = [entry for entry in reversed(_idle.copy()) if size / 2 < entry[0] < 2 * size]
    for entry in sorted(near, key=lambda entry: (entry[0] < size, entry[0])):
        with contextlib.suppress(ValueError, IndexError):  # another thread was quicker
            _idle.remove(entry)
            if entry[0] >= size:
                return entry[2]
            break
    return np.empty(size + _LINE, np.uint8)


def _give_back(block: NDArray[np.uint8]) -> None:
    _idle.append(
        (len(block) - _LINE, object(), block)
    )  # the object keeps `remove` from comparing arrays
    with contextlib.suppress(IndexError):
        while sum(entry[0] for entry in _idle.copy()) > MOST_IDLE_BYTES:
            _idle.popleft()
