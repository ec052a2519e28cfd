"""This checkout's times against another's, such as a release's, taken in turns in one run.

git worktree add ../released 18fbb9a
python benchmarks/against_checkout.py ../released [TARGET ...]
"""

import functools
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

CASES: list[tuple[str, dict[str, Any]]] = [
    ("octagon", {}),
    ("octagon", {"grid": (28, 28), "heads": 6}),
    ("octagon", {"grid": (112, 112), "batch": 2}),
    ("octagon", {"grid": (48, 80), "head_dim": 64}),
    *(("octagon", {"head_dim": size}) for size in (24, 16, 8)),
    ("octagon", {"grid": (14, 14)}),
    *((name, {}) for name in ("square", "window", "shifted_window", "halo", "neighbourhood")),
    *((name, {}) for name in ("dilated_neighbourhood", "cross", "hexagon", "disc", "causal")),
    *((name, {}) for name in ("video", "topk", "topk-layer", "gha_s_7_3")),
    *(("power-law", {"op": op}) for op in ("dot", "gat", "gcn")),
    *(("power-law", {"op": op, "heads": 3, "head_dim": 32}) for op in ("dot", "gat")),
    *(("topk", {"within": "octagon", "op": op}) for op in ("gat", "gcn")),
    ("knn", {}),
    ("pat_s", {"batch": 2}),
]
ROUNDS = 12
TURN_SECONDS = 0.12


def enter(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    import graphattn

    assert Path(graphattn.__file__).is_relative_to(checkout), graphattn.__file__


@functools.lru_cache(1)
def work_of(case: int) -> Any:
    import torch

    from graphattn.bench import contest, targets

    target, sizes = CASES[case]
    ours = targets.contest_for(target, contest.Setup(torch.device("cpu"), **sizes)).contestants[0]
    d_out = torch.randn_like(ours.forward())
    work = ours.train or (lambda: torch.autograd.grad(ours.forward(), ours.leaves, d_out))
    work()
    return work


def turn(case: int) -> float:
    """The median seconds of a few calls with backward, by a clock that needs neither checkout."""
    work, times = work_of(case), []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    time.sleep(0.02)  # so that this process's threads have stopped spinning
    return statistics.median(times)


def main(other: str, *chosen: str) -> None:
    context = multiprocessing.get_context("spawn")
    checkouts = Path(__file__).resolve().parents[1], Path(other).resolve()
    pools = [ProcessPoolExecutor(1, context, enter, (checkout,)) for checkout in checkouts]
    for case, (target, sizes) in enumerate(CASES):
        if chosen and target not in chosen:
            continue
        rounds = [[pool.submit(turn, case).result() for pool in pools] for _ in range(ROUNDS)]
        here, there = (1e3 * statistics.median(own) for own in zip(*rounds, strict=True))
        ratio = statistics.median(theirs / ours for ours, theirs in rounds)
        print(f"{target} {sizes or ''}: {here:.1f} ms here, {there:.1f} there, {ratio:.2f}×")


if __name__ == "__main__":
    main(*sys.argv[1:])
