"""Measuring time and memory."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

Work = Callable[[], object]


class Timing(NamedTuple):
    """In seconds. The spread is the interquartile range."""

    median: float
    spread: float


def interleaved(
    works: Mapping[str, Work], device: torch.device | str, rounds: int = 5, seconds: float = 0.0
) -> dict[str, Timing]:
    """Time each of `works` in turn, round after round, so that drift touches all alike.

    After a round to warm up, it runs at least `rounds` rounds and at least `seconds`.
    """
    device = torch.device(device)
    for work in works.values():
        work()
    times: dict[str, list[float]] = {name: [] for name in works}
    done, deadline = 0, time.perf_counter() + seconds
    while works and (done < max(rounds, 2) or time.perf_counter() < deadline):
        names = list(works)
        turn = done % len(names)
        for name in names[turn:] + names[:turn]:
            wait_for(device)
            start = time.perf_counter()
            works[name]()
            wait_for(device)
            times[name].append(time.perf_counter() - start)
        done += 1
    return {name: summary(own) for name, own in times.items()}


def summary(seconds: list[float]) -> Timing:
    low, middle, high = statistics.quantiles(seconds, method="inclusive")
    return Timing(middle, high - low)


def peak_memory(work: Work, device: torch.device | str) -> int:
    """The most bytes that torch held during `work`, beyond those it held before.

    Apple's MPS keeps no peak, so there it is what the driver holds afterwards.
    """
    device = torch.device(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type == "mps":
        torch.mps.empty_cache()
        before = torch.mps.driver_allocated_memory()
        work()
        return max(torch.mps.driver_allocated_memory() - before, 0)
    os.environ.setdefault("KINETO_LOG_LEVEL", "9")  # or the profiler chatters on stderr
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    clock = "start_ns" if all(hasattr(e, "start_ns") for e in events) else "start_us"  # torch 2.3
    for event in sorted(events, key=lambda event: getattr(event, clock)()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def kept_for_backward(work: Work) -> int:
    """The bytes of all the tensors, inputs included, that autograd saves during `work`."""
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, torch.nn.Parameter):  # a peer's wrapper has no storage
            return tensor
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work()
    return sum(sizes.values())


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
