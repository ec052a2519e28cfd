"""The figures of masks and scores that `graphattn bench masks` does not give.

python benchmarks/masks.py [scaling] [lengths] [first_call] [peak]
"""

import functools
import random
import resource
import sys
from pathlib import Path

import torch

import graphattn as ga
from graphattn.support.timing import interleaved, peak_memory, seconds_of

HEADS, DIM, REACH = 8, 64, 64


def window(tokens: int) -> ga.Graph:
    return ga.Graph.from_mask(lambda b, h, i, j: (i - j).abs() <= REACH, tokens)


def step(graph: ga.Graph, **options):
    """A forward and backward pass, to be called."""
    qkv = [torch.randn(1, HEADS, graph.nodes, DIM, requires_grad=True) for _ in range(3)]
    d_out = torch.randn(1, HEADS, graph.nodes, DIM)
    return lambda: torch.autograd.grad(ga.attention(*qkv, graph, **options), qkv, d_out)


def scaling() -> None:
    sizes = 13_107, 131_072
    making = interleaved({n: functools.partial(window, n) for n in sizes}, "cpu", rounds=3)
    steps = {tokens: step(window(tokens)) for tokens in sizes}
    passes = interleaved(steps, "cpu", rounds=3)
    for n in sizes:
        print(
            f"a window on {n:,} tokens: from_mask {1e3 * making[n].median:.0f} ms, with backward "
            f"{1e3 * passes[n].median:.0f} ms and {peak_memory(steps[n], 'cpu') / 1e6:.0f} MB"
        )


def lengths() -> None:
    """On Linux."""
    tokens = random.Random(0).sample(range(100, 2100), 1000)
    for count, n in enumerate(tokens, 1):
        i = torch.arange(n)
        step(ga.Graph.from_ranges(i - 8, i + 1))()
        step(ga.Graph.from_pattern("causal(8)", n))()
        if count in (10, 100, 500, 1000):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(
                f"after {count:,} lengths: {pages * resource.getpagesize() / 1e6:.0f} MB resident"
            )


def first_call() -> None:
    graph, slopes, table = window(4096), torch.rand(HEADS), torch.randn(HEADS, 2 * REACH + 1)
    step(graph)()
    for name, score_mod in {
        "a soft cap": lambda s, b, h, i, j: 30 * torch.tanh(s / 30),
        "ALiBi": lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
        "a table": lambda s, b, h, i, j: s + table[h, i - j + REACH],
    }.items():
        print(f"{name}: {seconds_of(step(graph, score_mod=score_mod)):.2f} s, with backward")


def peak() -> None:
    """Seven products of rows for each edge and head, against one large matrix product."""
    square, graph = torch.randn(2048, 2048), window(4096)
    times = interleaved({"matrix": lambda: square @ square, "window": step(graph)}, "cpu")
    flops = {"matrix": 2 * len(square) ** 3, "window": 14 * DIM * HEADS * len(graph.edges()[0])}
    for name, timing in times.items():
        print(f"{name}: {flops[name] / timing.median / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    for part in (first_call, peak, lengths, scaling):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
