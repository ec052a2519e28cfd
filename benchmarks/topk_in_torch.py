"""What Top-k keeps for backward on the `torch` back end, which is what a T4 or a Mac runs."""

from collections.abc import Callable
from typing import Any

import torch

import graphattn as ga
from graphattn.support.timing import kept_for_backward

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


if __name__ == "__main__":
    memory()
