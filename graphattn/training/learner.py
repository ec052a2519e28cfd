"""One optimiser step: accumulation, mixed precision, clipping and weight averaging."""

import copy
import math
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from graphattn.data.loading import Batch
from graphattn.errors import InputError, by
from graphattn.images.preprocessing import Preprocessing
from graphattn.models.store import ImageClassifier
from graphattn.training.config import Config
from graphattn.training.distill import Teacher
from graphattn.training.optimizer import load_optimizer_state, make_optimizer, optimizer_state
from graphattn.training.world import World


class StepResult(NamedTuple):
    """This process's share of a step. `loss` is summed over its `images`."""

    loss: float
    images: int
    skipped: list[str]


class Learner:
    """A model with all that changes it. `averaged` is the model to validate and to keep."""

    def __init__(self, config: Config, classifier: ImageClassifier, world: World) -> None:
        _check_machine(config, world)
        self.config, self.world = config, world
        model: Any = classifier.model.to(world.device)
        self.model: nn.Module = model
        self.averaged: nn.Module = copy.deepcopy(model) if config.ema_decay else model
        if config.grad_checkpointing:
            model.set_grad_checkpointing(True)
        self.optimizer = make_optimizer(self.model, config)
        self.scaler = torch.GradScaler(world.device.type, enabled=config.precision == "float16")
        self.teacher = Teacher(config.distill, classifier, world.device) if config.distill else None
        self.parallel = DistributedDataParallel(self.model) if world.size > 1 else None
        self._rehearse(classifier.preprocessing)
        self.forward: Any = self.parallel or self.model
        if config.compile:
            self.forward = torch.compile(self.forward)

    def _rehearse(self, view: Preprocessing) -> None:
        """One pass that changes nothing, to meet what cannot work before a run folder is made.

        It also lets DistributedDataParallel settle its buckets, which it lays out anew after its
        first pass. With three processes or more, that layout decides how the sums round.
        """
        inputs = torch.zeros(1, view.channels, *view.size, device=self.world.device)
        try:
            with self.autocast():
                logits = (self.parallel or self.model).eval()(inputs)
            logits.sum().backward()
        except RuntimeError as error:
            setting = f"img_size {by(view.size)} in {self.config.precision} on {self.world.device}"
            raise InputError(f"the model cannot run with {setting}: {error}") from error

    def autocast(self) -> AbstractContextManager[Any]:
        if self.config.precision == "float32":
            return nullcontext()
        return torch.autocast(self.world.device.type, getattr(torch, self.config.precision))

    def backward(self, parts: Iterable[tuple[int, Batch]], batch_size: int) -> StepResult:
        """Set the gradients, from this process's parts of a batch, each with its dropout seed."""
        self.optimizer.zero_grad()
        total, count, skipped = 0.0, 0, []
        for number, (seed, (inputs, targets, problems)) in enumerate(parts, 1):
            size = len(inputs)
            if size == 0:  # the other processes still wait for this one's gradients
                inputs, targets = inputs.new_zeros(2, *inputs.shape[1:]), targets.new_zeros(2)
            self.world.seed(seed)
            waits = number < self.config.accumulate
            with self.parallel.no_sync() if self.parallel and waits else nullcontext():
                loss = self._loss(inputs.to(self.world.device), targets.to(self.world.device))
                self.scaler.scale(loss * (size * self.world.size / batch_size)).backward()
            total, count = total + loss.item() * size, count + size
            skipped += problems
        return StepResult(total, count, skipped)

    def _loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with self.autocast():
            logits = self.forward(inputs).float()
            loss = F.cross_entropy(logits, targets, label_smoothing=self.config.label_smoothing)
            return self.teacher.blend(loss, logits, inputs) if self.teacher else loss

    def update(self, step: int, lr: float) -> bool:
        """Apply the gradients. False, with nothing changed, if they are not finite."""
        self.scaler.unscale_(self.optimizer)
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        norm = nn.utils.clip_grad_norm_(parameters, self.config.clip_grad or math.inf)
        if not self.scaler.is_enabled() and not norm.isfinite():  # the scaler expects overflows
            return False
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.config.ema_decay:
            self._average(min(self.config.ema_decay, (1 + step) / (10 + step)))
        return True

    @torch.no_grad()
    def _average(self, decay: float) -> None:
        torch._foreach_lerp_([*self.averaged.parameters()], [*self.model.parameters()], 1 - decay)
        buffers = dict(self.model.named_buffers())
        for name, buffer in self.averaged.named_buffers():
            buffer.copy_(buffers[name])

    def share_buffers(self) -> None:
        """Give every process the lead's batch-norm statistics, so that all validate one model."""
        if self.parallel:
            for buffer in self.averaged.buffers():
                torch.distributed.broadcast(buffer, 0)

    def close(self) -> None:
        """Let go of the process group, so that leaving it stops its threads."""
        self.parallel = self.forward = None

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a resume needs, named `PART/NAME`."""
        parts: dict[str, Mapping[str, Tensor]] = {
            "model": self.model.state_dict(),
            "averaged": self.averaged.state_dict() if self.config.ema_decay else {},
            "optimizer": optimizer_state(self.optimizer, self.model),
        }
        return {f"{part}/{key}": value for part in parts for key, value in parts[part].items()}

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        """The inverse of `state`, for a learner whose model already has its weights."""
        if self.config.ema_decay:
            self.averaged.load_state_dict(part_of(tensors, "averaged"))
        load_optimizer_state(self.optimizer, self.model, part_of(tensors, "optimizer"))


def part_of(tensors: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    """The tensors named `PART/NAME`, by name."""
    prefix = f"{part}/"
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def _check_machine(config: Config, world: World) -> None:
    if config.accumulate * world.size > config.batch_size:
        raise InputError(
            f"batch_size ({config.batch_size}) is the whole batch and cannot be cut into "
            f"accumulate ({config.accumulate}) parts on each of {world.size} processes"
        )
    compilers = [os.environ.get("CXX", "g++"), "clang++", "cl"]
    if config.compile and world.device.type == "cpu" and not any(map(shutil.which, compilers)):
        raise InputError("compile = true needs a C++ compiler on a CPU, and none was found")
    on_cuda = world.device.type == "cuda"
    if on_cuda and config.precision == "bfloat16" and not torch.cuda.is_bf16_supported():
        raise InputError(f"{world.device} has no bfloat16; use --set precision=float16")
