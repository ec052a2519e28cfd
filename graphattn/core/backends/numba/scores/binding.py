"""A score's machine code, and the parameters that one launch gives it."""

import array
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
from llvmlite import binding as llvm
from torch import Tensor

from graphattn.core.backends.numba.scores.functions import DIVISION_BY_ZERO
from graphattn.core.backends.numba.scores.lanes import Uncompilable
from graphattn.core.backends.numba.scores.reading import MOST_ENTRIES
from graphattn.core.backends.numba.scores.writing import written
from graphattn.core.scores.traced import SMALL, Traced, steps_of
from graphattn.core.tensors.private import constant
from graphattn.errors import InputError

_compiling = threading.Lock()


class Code(NamedTuple):
    address: int
    engine: Any
    """It owns the memory at that address."""


def refusal(score_mod: Traced, nodes: int) -> str | None:
    if nodes > SMALL:
        return f"with a score_mod it takes at most {SMALL:,} nodes, got {nodes:,}"
    if not all(0 < tensor.numel() <= MOST_ENTRIES for tensor in score_mod.tensors):
        return f"its score_mod reads a tensor that is empty or has over {MOST_ENTRIES:,} entries"
    return _problem(score_mod.text)


@constant
def _problem(text: str) -> str | None:
    return _why_uncompilable(text)


@functools.lru_cache(256)
def _why_uncompilable(text: str) -> str | None:
    try:
        written(text, False, None)
    except Uncompilable as error:
        return f"its score_mod {error}, which is not compiled"
    return None


@functools.lru_cache(256)
def compiled(text: str, bundled: bool, learning: tuple[int, ...] | None) -> Code:
    """The function that `written` describes."""
    source = str(written(text, bundled, learning))
    with _compiling:
        features = numba.config.CPU_FEATURES
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=numba.config.CPU_NAME or llvm.get_host_cpu_name(),
            features=llvm.get_host_cpu_features().flatten() if features is None else features,
            jit=True,
        )
        module = llvm.parse_assembly(source, llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
        passes.getModulePassManager().run(module, passes)
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return Code(engine.get_function_address("modify"), engine)


class Parameters:
    """What a score captured, as its code reads it. `sums` has each task's gradient of some."""

    def __init__(
        self,
        text: str,
        tensors: Sequence[Tensor],
        integers: Sequence[int],
        floats: Sequence[float],
        sums: dict[int, Tensor],
    ) -> None:
        self.tensors = [tensor.contiguous() for tensor in tensors]
        self.words = array.array("q", [0])
        for op, _, slot, note in steps_of(text):
            if op == "number" and note == "float":
                self.words.frombytes(struct.pack("d", floats[slot]))
            elif op == "number":
                self.words.append(integers[slot])
            elif op == "tensor":
                tensor, address = self.tensors[slot], sums[slot].data_ptr() if slot in sums else 0
                self.words.extend([tensor.data_ptr(), address, 4 * tensor.numel(), *tensor.shape])

    def data_ptr(self) -> int:
        return self.words.buffer_info()[0]

    def raise_any_fault(self) -> None:
        if (fault := self.words[0]) == DIVISION_BY_ZERO:
            raise InputError("score_mod divides an integer by zero")
        if fault:
            shape = tuple(self.tensors[fault - 1].shape)
            raise InputError(
                f"score_mod reads a tensor out of range: each axis of its shape, {shape}, needs an "
                "index within it on every edge"
            )
