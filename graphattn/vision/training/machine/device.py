"""Fitting a training to the machine: what it cannot do, what suits it, and torch's switches."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from graphattn.core.tensors.devices import check_device_has, pick_device
from graphattn.errors import InputError
from graphattn.support.randomness import generators_kept
from graphattn.vision.training.machine.world import World, cpu_threads
from graphattn.vision.training.settings.config import Config

# How CUDA, its libraries, MPS, and the CPU on Unix and on Windows say that memory has run out.
_NO_MEMORY = (
    *("out of memory", "STATUS_ALLOC_FAILED", "Invalid buffer size"),
    *("can't allocate memory", "not enough memory"),
)

STAYS_ON_CPU = (
    "Using the CPU, as Apple's GPU has no fused attention kernels and this model is small; "
    "--device mps overrides that."
)


def stays_on_cpu(config: Config) -> bool:
    """Whether `auto` passes over Apple's GPU, because the model is a laptop preset."""
    name = config.model.get("name", "" if config.finetune else "gha_nano")
    small = name.lower().endswith("nano") and "/" not in name
    return small and config.device == "auto" and pick_device("auto").type == "mps"


def device_for(config: Config) -> str:
    return "cpu" if stays_on_cpu(config) else config.device


def check_machine(config: Config, world: World) -> None:
    """Refuse settings that this machine cannot follow."""
    device = world.device
    if config.accumulate * world.size > config.batch_size:
        raise InputError(
            f"batch_size ({config.batch_size}) is the whole batch and cannot be cut into "
            f"accumulate ({config.accumulate}) parts on each of {world.size} processes"
        )
    compilers = [os.environ.get("CXX", "g++"), "clang++", "cl"]
    if config.compile and device.type == "cpu" and not any(map(shutil.which, compilers)):
        raise InputError("compile = true needs a C++ compiler on a CPU, and none was found")
    needed = ["compile"] * config.compile + [f"training in {config.precision}", config.precision]
    check_device_has(device, *needed, "training", dtype_flag="--set precision=")


def is_out_of_memory(error: BaseException) -> bool:
    said = any(words in str(error) for words in _NO_MEMORY)
    return said or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)


@contextmanager
def borrowed(config: Config, world: World) -> Iterator[None]:
    """Set the process up for a training, then leave threads, switches and generators as found."""
    with ExitStack() as undo:
        undo.enter_context(cpu_threads(config.threads))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(generators_kept())
        if world.device.type != "cpu":
            module = getattr(torch, world.device.type)
            undo.callback(module.set_rng_state, module.get_rng_state())
        if config.tf32:
            matmul = torch.backends.cuda.matmul
            undo.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
            matmul.allow_tf32 = True
        if config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it once
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            undo.callback(
                setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark
            )
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.benchmark = False
        yield
