"""What the Triton kernels need of a GPU: `python -m benchmarks.triton_resources [preset ...]`.

It needs none. Each preset makes a training step on meta tensors, and Triton compiles every launch
as it would for that GPU. Spills are the bytes of stack that each thread takes.
"""

import argparse
import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

import graphattn as ga
from graphattn.bench.cores import GRIDS
from graphattn.core.backends import dispatch
from graphattn.core.backends import triton as back_end
from graphattn.core.backends.triton import blocks
from graphattn.core.graphs.graph import form_of
from graphattn.errors import by
from graphattn.patterns.gallery import GALLERY
from graphattn.vision.models.presets import PRESETS

CAPABILITIES = (80, 90)
DTYPES = ("bfloat16", "float32")


class Facts(NamedTuple):
    kernel: str
    key: str
    """Equal for two launches of the same compiled code."""
    grid: tuple[int, ...]
    target: int
    warps: int
    registers: int
    spills: int
    shared: int
    tensor_cores: bool
    atomics: bool


def preset_step(name, dtype):
    dtype = getattr(torch, dtype)
    model = ga.create_model(name, backend="triton").to("meta", dtype)
    model(torch.empty(128, 3, *PRESETS[name].img_size, device="meta", dtype=dtype)).sum().backward()


def layer_step(graph, op, grid, dtype="bfloat16", batch=2, heads=2, dim=32, mask=False, **options):
    """A step of one `ga.GraphAttention` whose heads are `dim` wide."""
    like = {"device": "meta", "dtype": getattr(torch, dtype)}
    layer = ga.GraphAttention(heads * dim, heads, graph, op, grid=grid, backend="triton", **options)
    layer.to(**like)
    x = torch.empty(batch, layer.global_tokens + torch.Size(grid).numel(), heads * dim, **like)
    mask = torch.empty(x.shape[:2], dtype=torch.bool, device="meta") if mask else None
    layer(x.requires_grad_(), grid, mask=mask).sum().backward()


def compiled(jobs):
    """For each `(capability, step)`, the `Facts` of each kernel that `step()` launches.

    The work goes to new processes, since one that interprets Triton cannot also compile it.
    """
    workers = min(len(jobs), torch.get_num_threads())
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        results = pool.map(_launches, *zip(*jobs, strict=True))
    with pool:
        yield from results


def _launches(capability, step):
    import triton
    from triton.backends.compiler import GPUTarget

    found, run = {}, triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        binary = run(kernel, *args, grid=grid, warmup=True, **options)
        if binary.hash not in found:
            found[binary.hash] = _facts(binary, grid)

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(back_end, "_device_problem", return_value=None),
        mock.patch.object(back_end, "routes", return_value=True),
        mock.patch.object(torch.cuda, "device"),
    ):
        step()
    return list(found.values())


def _facts(binary, grid):
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(binary.asm["cubin"])
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spills = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = binary.asm["ptx"]
    return Facts(
        binary.name,
        binary.hash,
        grid,
        int(re.search(r"\.target sm_(\d+)", ptx)[1]),
        binary.metadata.num_warps,
        registers,
        spills,
        binary.metadata.shared,
        tensor_cores=bool(re.search(r"wgmma\.mma_async|mma\.sync", ptx)),
        atomics=bool(re.search(r"\b(atom|red)\.global", ptx)),
    )


def print_kernels(presets):
    runs = [(name, dtype, gpu) for name in presets for dtype in DTYPES for gpu in CAPABILITIES]
    jobs = [(gpu, functools.partial(preset_step, name, dtype)) for name, dtype, gpu in runs]
    line = "{:11} {:9} {:6} {:22} {:>5} {:>9} {:>6} {:>7}".format
    print(line("preset", "dtype", "GPU", "kernel", "warps", "registers", "spills", "shared"))
    for (name, dtype, gpu), kernels in zip(runs, compiled(jobs), strict=True):
        for own in kernels:
            figures = own.warps, own.registers, own.spills, own.shared
            print(line(name, dtype, f"sm_{gpu}", own.kernel, *figures), flush=True)


def print_fill(presets):
    """Top-k and routed graphs choose their edges as they run, so only patterns have a figure."""
    layouts = {}

    def note(call, backend):
        if call.form.kind == "tiles":
            layouts[f"{name} at {by(call.form.grid)}"] = call.form.laid
        return call.v

    for name in presets:
        with mock.patch.object(dispatch, "run", note), torch.device("meta"):
            ga.create_model(name)(torch.empty(1, 3, *PRESETS[name].img_size))
    for name, make in GALLERY.items():
        grid = GRIDS[make().ndim]
        layouts[f"{name} at {by(grid)}"] = form_of(ga.Graph.from_pattern(name, grid)).laid
    line = "{:32} {:>14} {:>14}".format
    print(line("edges among the pairs", "by update", "by sensor"))
    for name, layout in layouts.items():
        sides = ((blocks.fill(layout, side), blocks.shape(layout[0], side)) for side in (0, 1))
        print(line(name, *(f"{fill:.0%} of {by(shape)}" for fill, shape in sides)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(PRESETS))
    presets = parser.parse_args().presets
    print_fill(presets)
    print()
    print_kernels(presets)
