"""What Top-k costs on the `torch` back end, which is what a T4 or a Mac runs.

python benchmarks/topk_in_torch.py [memory] [seconds]
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import graphattn as ga
from graphattn.support.timing import kept_for_backward, peak_memory

PRESET, OPERATORS = "gha_s_7_3", ("gat", "dot", "gcn", "gin")
ORDINARY = {"graph": "full", "op": "dot", "bias": "none"}


def forward(batch: int, autocast: bool = False, **settings: Any) -> Callable[[], torch.Tensor]:
    model = ga.create_model(PRESET, backend="torch", **settings)
    images = torch.randn(batch, 3, 32, 32)

    def work() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            logits: torch.Tensor = model(images)
        return logits

    return work


def memory() -> None:
    """For one more image, which leaves the weights out."""

    def kept(autocast: bool, **settings: Any) -> int:
        sizes = []
        for batch in (1, 2):
            results: list[torch.Tensor] = []  # or freed memory is reused, and counted once
            work = forward(batch, autocast, **settings)
            sizes.append(kept_for_backward(lambda: results.append(work())))  # noqa: B023
        return sizes[1] - sizes[0]

    for autocast in (False, True):
        ordinary = kept(autocast, **ORDINARY)
        ratios = [f"{op} {kept(autocast, op=op) / ordinary:.2f}×" for op in OPERATORS]
        precision = "under autocast" if autocast else "in float32"
        print(f"{precision}, ordinary attention keeps {ordinary / 1e6:.1f} MB an image;", *ratios)


def seconds() -> None:
    """A training step at batch 16, against the same equations with everything kept."""
    work = forward(16)

    def step(recompute: bool) -> None:
        with mock.patch("graphattn.core.tensors.recomputing.is_eager", return_value=recompute):
            work().sum().backward()

    times: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(3):
        for recompute, own in times.items():
            start = time.process_time()
            step(recompute)
            own.append(time.process_time() - start)
    for recompute, own in times.items():
        peak = peak_memory(functools.partial(step, recompute), "cpu")
        name = "recomputed in blocks" if recompute else "kept"
        print(f"{name}: {min(own):.2f} s of CPU, {peak / 1e6:.0f} MB at peak")


if __name__ == "__main__":
    for part in (memory, seconds):
        if len(sys.argv) == 1 or part.__name__ in sys.argv:
            part()
