"""Measuring time and memory."""

import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Work = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    """The seconds that one piece of work took in each round."""

    seconds: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The interquartile range."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return high - low

    def over(self, other: "Timing") -> float:
        """This time over `other`, as the median of the rounds' ratios, which cancels drift."""
        return statistics.median(a / b for a, b in zip(self.seconds, other.seconds, strict=True))


def seconds_of(work: Work, device: torch.device | str = "cpu") -> float:
    """The wall time of one call, with all that it queued on `device`."""
    _wait_for(torch.device(device))
    start = time.perf_counter()
    work()
    _wait_for(torch.device(device))
    return time.perf_counter() - start


def interleaved(
    works: Mapping[str, Work],
    device: torch.device | str,
    rounds: int = 5,
    seconds: float = 0.0,
    warm_up: bool = True,
) -> dict[str, Timing]:
    """Time each of `works` in turn, for at least `rounds` rounds and at least `seconds`.

    The order rotates and reverses, so that none always meets the cache that one rival leaves.
    """
    if warm_up:
        for work in works.values():
            work()
    names = list(works)
    times: dict[str, list[float]] = {name: [] for name in names}
    done, deadline = 0, time.perf_counter() + seconds
    while works and (done < rounds or time.perf_counter() < deadline):
        first = done % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(seconds_of(works[name], device))
        done += 1
        if done % len(names) == 0:
            names.reverse()
    return {name: Timing(own) for name, own in times.items()}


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
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return tensor  # a peer's wrapper or sparse matrix has no storage
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work()
    return sum(sizes.values())


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
