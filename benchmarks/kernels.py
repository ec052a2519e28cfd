"""The CPU kernels' figures that `graphattn bench` does not give.

python benchmarks/kernels.py
"""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import graphattn as ga
from graphattn.bench.measure import interleaved, kept_for_backward
from graphattn.patterns import octagon
from graphattn.patterns.tiling import tile

REPEATS = 15
FIRST_CALLS = """
import time, torch, graphattn as ga
x = torch.randn(2, 4, 4, 32, requires_grad=True)
layers = ga.GraphAttention(32, 2, "octagon"), ga.GraphAttention(32, 2, ga.TopK(4), "gat")
start = time.perf_counter()
for layer in layers:
    layer(x).sum().backward()
    print(time.perf_counter() - start)
"""


class Step(NamedTuple):
    forward: Callable[[], torch.Tensor]
    leaves: Sequence[torch.Tensor]


def octagon_step(batch: int, side: int) -> Step:
    graph = ga.Graph.from_pattern("octagon", (side, side))
    q, k, v = (torch.randn(batch, 3, side**2, 32, requires_grad=True) for _ in range(3))
    bias = torch.randn(3, 12, 24, requires_grad=True)
    return Step(lambda: ga.attention(q, k, v, graph, bias), (q, k, v, bias))


def with_backward(step: Step) -> Callable[[], object]:
    d_out = torch.randn_like(step.forward())
    return lambda: torch.autograd.grad(step.forward(), step.leaves, d_out)


def on_threads(count: int, work: Callable[[], object]) -> Callable[[], object]:
    """Many calls in a row, since a thread that has gone to sleep takes a while to wake."""

    def repeat() -> None:
        torch.set_num_threads(count)
        for _ in range(REPEATS):
            work()

    return repeat


def scaling() -> None:
    for batch in (1, 8):
        steps = {str(side): octagon_step(batch, side) for side in (56, 177)}
        works = {side: with_backward(step) for side, step in steps.items()}
        small, large = (t.median for t in interleaved(works, "cpu", seconds=3).values())
        kept = [kept_for_backward(step.forward) for step in steps.values()]
        print(
            f"octagon, batch {batch}, 56×56 to 177×177 (9.99× the tokens): {1e3 * small:.1f} to "
            f"{1e3 * large:.1f} ms, {large / small:.1f}×; kept memory {kept[1] / kept[0]:.2f}×"
        )


def batch_of_one() -> None:
    builder = ga.TopK(0.45, calibrate=(16, 16))
    q, k, v = (torch.randn(1, 3, 256, 64, requires_grad=True) for _ in range(3))
    s, t = torch.randn(2, 1, 3, 256)
    steps = {
        "octagon, 56×56": octagon_step(1, 56),
        "octagon, 177×177": octagon_step(1, 177),
        "Top-k": Step(
            lambda: ga.softmax_sum(builder(q, k, (16, 16)), v, additive=(s, t)), (q, k, v)
        ),
    }
    images, kernel = torch.randn(16, 64, 16, 16), torch.randn(64, 64, 3, 3)
    cases = {f"{name}, batch 1": with_backward(step) for name, step in steps.items()}
    cases["torch's convolution, for scale"] = lambda: torch.conv2d(images, kernel)
    for name, work in cases.items():
        works = {str(count): on_threads(count, work) for count in (1, 2)}
        one, two = (t.median / REPEATS for t in interleaved(works, "cpu", seconds=2).values())
        print(f"{name}: {1e3 * one:.2f} ms on one thread, {1e3 * two:.2f} ms on two")


def compiling() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "filled"):
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            output = subprocess.check_output([sys.executable, "-c", FIRST_CALLS], env=environment)
            pattern, both = map(float, output.split())
            print(
                f"first calls, cache {state}: {pattern:.2f} s for a pattern, {both:.2f} s for both"
            )


def tiling() -> None:
    for side in (512, 1024, 2048):
        start = time.perf_counter()
        tile(octagon(), (side, side))
        seconds = time.perf_counter() - start
        tracemalloc.start()
        tile(octagon(), (side, side))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"the octagon's tables for {side}×{side}: {seconds:.2f} s, {peak / 1e6:.0f} MB at peak"
        )


if __name__ == "__main__":
    for part in (scaling, batch_of_one, compiling, tiling):
        if len(sys.argv) == 1 or part.__name__ in sys.argv:
            part()
