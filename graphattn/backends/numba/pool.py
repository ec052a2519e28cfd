"""Reusing the memory of large results.

The system hands out a large tensor as untouched pages, and faulting those in can take longer than
the kernel that fills them. So a result's memory comes back here when the result is freed.
"""

import collections
import contextlib
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphattn.backends import fused
from graphattn.tensors.caching import EMPTIERS
from graphattn.tensors.private import is_profiling

LEAST_BYTES = 2**20
MOST_IDLE_BYTES = 2**29
_LINE = 64

# Each use is one atomic step with no lock, since a result may be freed in any thread at any time.
_idle: collections.deque[tuple[int, object, NDArray[np.uint8]]] = collections.deque()
EMPTIERS.append(_idle.clear)


def new_features(like: Tensor, batch: int | None = None) -> Tensor:
    """`fused.new_features` in float32, from idle memory if there is some of that size."""
    own_batch, heads, nodes, dim = like.shape
    shape = (own_batch if batch is None else batch, heads, nodes, dim)
    size = 4 * shape[0] * heads * nodes * dim
    profiled = is_profiling()  # it sees only torch's own memory
    if profiled or not LEAST_BYTES <= size <= MOST_IDLE_BYTES:
        return fused.new_features(like, batch)
    block = _take(size)
    strides = [4 * stride for stride in fused.feature_strides(like)]
    array: NDArray[np.float32] = np.ndarray(
        shape, np.float32, block, -block.ctypes.data % _LINE, strides
    )
    weakref.finalize(array, _give_back, size, block).atexit = False
    return torch.from_numpy(array)


def _take(size: int) -> NDArray[np.uint8]:
    for entry in reversed(_idle.copy()):
        if entry[0] == size:
            with contextlib.suppress(ValueError, IndexError):  # another thread was quicker
                _idle.remove(entry)
                return entry[2]
    return np.empty(size + _LINE, np.uint8)


def _give_back(size: int, block: NDArray[np.uint8]) -> None:
    _idle.append((size, object(), block))  # the object keeps `remove` from comparing arrays
    with contextlib.suppress(IndexError):
        while sum(entry[0] for entry in _idle.copy()) > MOST_IDLE_BYTES:
            _idle.popleft()
