"""Where a training runs: this process's device, and its peers under `torchrun`."""

import gc
import importlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from graphattn.core.tensors.devices import pick_device
from graphattn.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """All processes must call `sum`, `gather` and `on_lead` in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def lead(self) -> bool:
        """Whether this is the process that reads and writes the run folder."""
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        """Each value, summed over the processes."""
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def gather(self, value: T) -> list[T]:
        """Every process's `value`."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_lead(self, action: Callable[[], T]) -> T:
        """Run `action` on the lead alone. Everyone gets its result, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.lead:
            try:
                outcome[0] = action()
            except (InputError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def seed(self, seed: int) -> None:
        """Seed the CPU and this device. `torch.manual_seed` is too slow for every step."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            getattr(torch, self.device.type).manual_seed(seed)


@contextmanager
def cpu_threads(count: int | None) -> Iterator[int]:
    """Have torch use `count` threads for a while, or leave it be. Gives the number in use."""
    before = torch.get_num_threads()
    if count:
        torch.set_num_threads(count)
    try:
        yield count or before
    finally:
        if count:
            torch.set_num_threads(before)


@contextmanager
def join_world(device: str) -> Iterator[World]:
    """Meet the other processes, if `torchrun` started any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        chosen = pick_device(device)
        with torch.cuda.device(chosen if chosen.type == "cuda" else -1):
            yield World(chosen)
        return
    chosen = pick_device(device, int(os.environ.get("LOCAL_RANK", 0)))
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    ours = not dist.is_initialized()  # a script that trains several runs joins once, itself
    if ours:
        # gloo's threads can abort Python's exit, and they stop only when nothing holds the group.
        # This module, which the optimiser imports later, would keep it as a default argument.
        importlib.import_module("torch.distributed.nn")
        dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
    try:
        yield World(chosen, dist.get_rank(), dist.get_world_size())
    finally:
        gc.collect()
        # torch 2.3 holds the GIL while it joins gloo's threads, which need it to free the last
        # tensors they sent. Let them finish; a barrier would hang if a peer has failed.
        time.sleep(0.25)
        if ours:
            dist.destroy_process_group()
