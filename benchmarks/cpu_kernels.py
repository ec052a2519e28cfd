"""The CPU kernels' figures that `graphattn bench` does not give.

python benchmarks/cpu_kernels.py [scaling] [batch_of_one] [compiling] [side_by_side] [tiling]
"""

import os
import re
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import graphattn as ga
from graphattn.bench.edge_lists import power_law
from graphattn.patterns import octagon
from graphattn.patterns.tiling import tile
from graphattn.support.timing import interleaved, kept_for_backward, peak_memory

REPEATS = 15
FIRST_CALL = """
import sys, time, torch, graphattn as ga
x = torch.randn(2, 16, 16, 32, requires_grad=True)
graph, op = {
    "a pattern": ("octagon", "dot"),
    "Top-k": (ga.TopK(4), "gat"),
    "an edge list": (ga.Graph.from_edge_index(torch.randint(256, (2, 999)), 256), "dot"),
    "Top-k within a pattern": (ga.TopK(4, within="octagon"), "gat"),
}[sys.argv[1]]
layer, start = ga.GraphAttention(32, 2, graph, op), time.process_time()
layer(x).sum().backward()
print(time.process_time() - start)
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


def edge_step(nodes: int, links: int) -> Step:
    graph = ga.Graph.from_edge_index(power_law(nodes, links), nodes)
    q, k, v = (torch.randn(1, 4, nodes, 16, requires_grad=True) for _ in range(3))
    return Step(lambda: ga.attention(q, k, v, graph), (q, k, v))


def within_step(side: int) -> Step:
    builder = ga.TopK(0.45, within="octagon")
    q, k, v = (torch.randn(2, 3, side**2, 32, requires_grad=True) for _ in range(3))
    return Step(lambda: ga.weighted_sum(builder(q, k, (side, side)), v), (q, k, v))


def scaling() -> None:
    """Each pair's second graph has ten times the edges."""
    pairs: dict[str, Callable[[], tuple[Step, Step]]] = {
        "octagon, batch 1, 56×56 to 177×177": lambda: (octagon_step(1, 56), octagon_step(1, 177)),
        "the same at batch 8": lambda: (octagon_step(8, 56), octagon_step(8, 177)),
        "Top-k within it, batch 2": lambda: (within_step(56), within_step(177)),
        "power law, 20,000 nodes, 2 to 20 links": lambda: (
            edge_step(20_000, 2),
            edge_step(20_000, 20),
        ),
        "power law, 2,000 to 20,000 nodes": lambda: (edge_step(2_000, 10), edge_step(20_000, 10)),
        "power law, 20,000 to 200,000 nodes": lambda: (
            edge_step(20_000, 10),
            edge_step(200_000, 10),
        ),
    }
    for name, make in pairs.items():
        steps = make()
        works = {str(index): with_backward(step) for index, step in enumerate(steps)}
        small, large = (t.median for t in interleaved(works, "cpu", seconds=2).values())
        kept = [kept_for_backward(step.forward) for step in steps]
        peak = [peak_memory(work, "cpu") for work in works.values()]
        print(
            f"{name}: {1e3 * small:.1f} to {1e3 * large:.1f} ms, {large / small:.1f}×; "
            f"kept memory {kept[1] / kept[0]:.1f}×, peak {peak[1] / peak[0]:.1f}×"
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
    for case in ("a pattern", "Top-k", "an edge list", "Top-k within a pattern"):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", FIRST_CALL, case]
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            first, cached = (float(subprocess.check_output(command, env=environment)) for _ in "12")
            print(
                f"the first call on {case}: {first:.1f} s of CPU, and {cached:.2f} s from the cache"
            )


def side_by_side() -> None:
    """An epoch of the default training, alone and beside another."""
    ga.create_model("gha_nano")(torch.randn(2, 3, 32, 32)).sum().backward()  # compiles

    def train(folder: Path) -> subprocess.Popen[str]:
        command = [sys.executable, "-m", "graphattn", "train", "--epochs", "1", "--output", folder]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    for count in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            for run in [train(Path(folder, str(index))) for index in range(count)]:
                seconds = re.findall(r"epoch 1/1 .* ([\d.]+) s", run.communicate()[0])[-1]
                print(f"an epoch of {count} at once: {seconds} s")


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
    for part in (scaling, batch_of_one, compiling, side_by_side, tiling):
        if len(sys.argv) == 1 or part.__name__ in sys.argv:
            part()
