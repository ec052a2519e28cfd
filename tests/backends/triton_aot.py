"""Compile the kernels of some calls for a GPU that need not be present, and print their facts.

It is a script, because a process that interprets Triton cannot also compile it. The launchers run
as they do in training, on meta tensors, and Triton specialises each launch as it would for a GPU.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from graphattn.backends.pairs import TopKSettings
from graphattn.backends.triton import launch, tiles, topk
from graphattn.forms.tiles import lay_out

META = torch.device("meta")


def features(dtype, batch, heads, nodes, dim):
    x = torch.empty(batch, nodes, heads, dim, dtype=getattr(torch, dtype), device=META)
    return x.transpose(1, 2)


def run_tiles(dtype, heads, dim, grid, pattern, batch=128, leaders=0, bias=True, mask=False):
    graph = lay_out(pattern, grid, None, leaders)
    x = features(dtype, batch, heads, graph.sensors, dim)
    biases = [
        torch.empty(heads, variants, updates, leaders + sensors, device=META)
        for variants, updates, sensors in graph.kernel_shapes()
        if bias
    ]
    mask = torch.empty(batch, graph.sensors, dtype=torch.bool, device=META) if mask else None
    inputs = (x, x, x, biases, mask, graph.groups(META))
    tiles.backward(x, *tiles.forward(*inputs), *inputs)


def run_topk(dtype, heads, dim, nodes, batch=128, symmetrize="all", binary=False, calibrated=True):
    x = features(dtype, batch, heads, nodes, dim)
    terms = torch.empty(batch, heads, 2, nodes, device=META)
    tables = [torch.empty(nodes, nodes, device=META)] * 2 if calibrated else []
    inputs = (x, x, x, terms, tables, TopKSettings(1, symmetrize, not binary, binary))
    topk.backward(x, *topk.forward(*inputs), *inputs)


def facts(capability, call):
    found = []

    def compile_only(kernel, grid, device, *args, warps):
        binary = kernel.warmup(*args, grid=grid, num_warps=warps, num_stages=launch.STAGES)
        found.append(
            {
                "kernel": kernel.__name__,
                "grid": grid,
                "target": re.search(r"\.target sm_(\d+)", binary.asm["ptx"])[1],
                "shared": binary.metadata.shared,
                "tensor_cores": bool(re.search(r"wgmma\.mma_async|mma\.sync", binary.asm["ptx"])),
                "cubin": len(binary.asm["cubin"]),
            }
        )

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    tiles.launch = topk.launch = compile_only
    (run_topk if "nodes" in call else run_tiles)(**call)
    return found


if __name__ == "__main__":
    print(json.dumps([facts(*request) for request in json.load(sys.stdin)]))
