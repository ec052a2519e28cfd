"""Times `graphattn.natten` on a CPU: `python benchmarks/natten_speed.py [training|forward]`.

`training` is forward + backward against the plain PyTorch of `graphattn bench`, which gets its own
layout for free. `forward` is against NATTEN, which must be installed.
"""

import functools
import sys

import torch

import graphattn as ga
from graphattn import natten
from graphattn.bench.pattern_peers import peers
from graphattn.core.graphs.graph import form_of
from graphattn.errors import by
from graphattn.natten import legacy
from graphattn.patterns import neighbourhood
from graphattn.support.timing import interleaved

HEADS, DIM = 3, 32


def split_pair(q, k, v):
    return legacy.na2d_av(legacy.na2d_qk(q * DIM**-0.5, k, 7).softmax(-1), v, 7)


def training(batch=8, grid=(56, 56)):
    heads_last = torch.randn(4, batch, *grid, HEADS, DIM)
    heads_first = heads_last.movedim(-2, 2)
    form = form_of(ga.Graph.from_pattern(neighbourhood(7), grid))
    plain = peers(neighbourhood(7), form, torch.device("cpu"))
    calls = {
        "na2d": (functools.partial(natten.na2d, kernel_size=7), heads_last),
        "na2d_qk, softmax, na2d_av": (split_pair, heads_first),
    } | {
        name: (functools.partial(peer, bias=None), heads_first.flatten(3, 4))
        for name, peer in plain.items()
    }
    works, expected = {}, natten.na2d(*heads_last[:3], 7).movedim(-2, 1).flatten()
    for name, (call, tensors) in calls.items():
        *inputs, d_out = (x.contiguous().clone().requires_grad_() for x in tensors)
        with ga.record_paths() as taken:
            out = call(*inputs)
        assert all(choice.backend == "numba" for choice in taken), taken
        torch.testing.assert_close(
            (out.movedim(-2, 1) if name == "na2d" else out).flatten(), expected
        )
        works[name] = functools.partial(step, call, inputs, d_out.detach())
    times = interleaved(works, "cpu", rounds=15)
    best = min(times[name].median for name in plain)
    print(f"Forward + backward, kernel 7, {by(grid)}, batch {batch}, {HEADS} heads of {DIM}")
    for name, (median, spread) in times.items():
        print(f"{name:28} {median * 1e3:7.1f} ± {spread * 1e3:4.1f} ms {best / median:5.1f}×")


def step(call, inputs, d_out):
    torch.autograd.grad(call(*inputs), inputs, d_out)


@torch.no_grad()
def forward():
    import natten as real

    print(f"Forward against NATTEN {real.__version__}, batch 1, {HEADS} heads of {DIM}")
    for grid, kernel in (((56, 56), 7), ((56, 56), 13), ((8, 20, 20), (3, 7, 7))):
        q, k, v = torch.randn(3, 1, *grid, HEADS, DIM)
        works = {
            name: functools.partial(getattr(package, f"na{len(grid)}d"), q, k, v, kernel)
            for name, package in (("ours", natten), ("theirs", real))
        }
        error = (works["ours"]() - works["theirs"]()).abs().max()
        ours, theirs = (timing.median for timing in interleaved(works, "cpu").values())
        print(
            f"{by(grid)}, kernel {kernel}: {ours * 1e3:.1f} ms against {theirs * 1e3:.0f} ms, "
            f"{theirs / ours:.0f}×, largest difference {error:.0e}"
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("training", "forward"):
        {"training": training, "forward": forward}[part]()
