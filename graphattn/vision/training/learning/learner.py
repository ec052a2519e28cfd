"""One optimiser step: accumulation, mixed precision, clipping and weight averaging."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from graphattn.errors import InputError, by
from graphattn.vision.data.loading import Batch
from graphattn.vision.models.classifier import ImageClassifier
from graphattn.vision.models.parts import modes_kept, resting_parts
from graphattn.vision.training.learning.distill import Teacher
from graphattn.vision.training.learning.frozen import features_of
from graphattn.vision.training.learning.optimizer import (
    load_optimizer_state,
    make_optimizer,
    optimizer_state,
)
from graphattn.vision.training.machine.device import check_machine
from graphattn.vision.training.machine.world import World
from graphattn.vision.training.settings.config import Config


class StepResult(NamedTuple):
    """This process's share of a step: each part's mean loss, still on the device, and its size."""

    losses: list[Tensor]
    sizes: list[int]
    skipped: list[str]


class Learner:
    """A model with all that changes it. `averaged` is the model to validate and to keep.

    With `on_features`, a step takes the frozen model's features and runs the head alone.
    """

    def __init__(
        self, config: Config, classifier: ImageClassifier, world: World, steady: bool = False
    ) -> None:
        """`steady` says that an image is the same input in every epoch."""
        check_machine(config, world)
        self.config, self.world = config, world
        model: Any = classifier.model.to(world.device)
        self.model: nn.Module = model
        self.head = classifier.head
        self.averaged: nn.Module = copy.deepcopy(model) if config.ema_decay else model
        self.teacher = Teacher(config.distill, classifier, world.device) if config.distill else None
        self.scaler = torch.GradScaler(world.device.type, enabled=config.precision == "float16")
        view = classifier.preprocessing
        inputs = torch.zeros(1, view.channels, *view.size, device=world.device)
        with ExitStack() as undo:  # the model may be the caller's
            undo.enter_context(modes_kept(model))
            self._fit_out(undo)
            self.optimizer = make_optimizer(self.model, self.head, config)
            try:
                with modes_kept(model):
                    self._rehearse(inputs, len(classifier.classes), steady and not self.teacher)
            except RuntimeError as error:
                setting = f"img_size {by(view.size)} in {config.precision} on {world.device}"
                raise InputError(f"the model cannot run with {setting}: {error}") from error
            self.resting = resting_parts(model)
            model.eval()
            self._undo = undo.pop_all()
        if config.compile:
            self.forward: Any = torch.compile(self.forward)

    def _fit_out(self, undo: ExitStack) -> None:
        model: Any = self.model
        if self.config.grad_checkpointing:
            if not hasattr(model, "set_grad_checkpointing"):
                raise InputError("grad_checkpointing needs a model with set_grad_checkpointing()")
            model.set_grad_checkpointing(True)
            undo.callback(model.set_grad_checkpointing, False)
        trained = self.head if self.config.freeze else model
        if trained is None:
            raise InputError(
                "freeze trains the layer that makes the logits, and no linear layer or convolution "
                "does; give the module a method get_classifier() that returns the part to train"
            )
        learning = set(trained.parameters())
        for parameter in model.parameters():
            if parameter.requires_grad and parameter not in learning:
                undo.callback(parameter.requires_grad_(False).requires_grad_, True)
            if parameter.requires_grad and parameter.ndim > 1 and 1 in parameter.shape:
                undo.enter_context(_match_strides(parameter))
        if not any(parameter.requires_grad for parameter in learning):
            raise InputError("the model has no parameter to train")
        undo.callback(model.zero_grad)

    def _rehearse(self, inputs: Tensor, classes: int, steady: bool) -> None:
        """One pass that changes nothing, to meet what cannot work before a run folder is made.

        It also lets DistributedDataParallel settle its buckets, which it lays out anew after its
        first pass. With three processes or more, that layout decides how the sums round.
        """
        with self.autocast():
            self.model.eval().zero_grad()
            head = self.head if self.config.freeze and steady else None
            features = None if head is None else features_of(self.model, head, inputs)
            self.on_features = features is not None
            stepped = self.model if head is None or features is None else head
            self.parallel = DistributedDataParallel(stepped) if self.world.size > 1 else None
            self.forward = self.parallel or stepped
            logits = self.forward(inputs if features is None else features)
        if not isinstance(logits, Tensor) or logits.shape != (1, classes):
            made = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(
                f"the data has {classes:,} classes, so the model must return (1, {classes}) logits "
                f"for one image, got {made}"
            )
        logits.sum().backward()

    def autocast(self) -> AbstractContextManager[Any]:
        if self.config.precision == "float32":
            return nullcontext()
        return torch.autocast(self.world.device.type, getattr(torch, self.config.precision))

    def backward(self, parts: Iterable[tuple[int, Batch]], batch_size: int) -> StepResult:
        """Set the gradients, from this process's parts of a batch, each with its dropout seed."""
        self.optimizer.zero_grad()
        if self.model.training == self.config.freeze:  # frozen batch norms keep their statistics
            self.model.train(not self.config.freeze)
            for part in self.resting:
                part.eval()
        result = StepResult([], [], [])
        for number, (seed, (inputs, targets, problems)) in enumerate(parts, 1):
            size = len(inputs)
            if size == 0:  # the other processes still wait for this one's gradients
                inputs, targets = inputs.new_zeros(2, *inputs.shape[1:]), targets.new_zeros(2)
            self.world.seed(seed)
            waits = number < self.config.accumulate
            with (
                self.parallel.no_sync() if self.parallel and waits else nullcontext(),
                _lone_image(self.model) if size == 1 else nullcontext(),
            ):
                loss = self._loss(inputs.to(self.world.device), targets.to(self.world.device))
                self.scaler.scale(loss * (size * self.world.size / batch_size)).backward()
            result.losses.append(loss.detach())
            result.sizes.append(size)
            result.skipped.extend(problems)
        return result

    def _loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with self.autocast():
            logits = self.forward(inputs).float()
            loss = F.cross_entropy(logits, targets, label_smoothing=self.config.label_smoothing)
            return self.teacher.blend(loss, logits, inputs) if self.teacher else loss

    def update(self, step: int, lr: float) -> Tensor:
        """Apply the gradients, and give their norm. If it is not finite, the model is spoilt."""
        self.scaler.unscale_(self.optimizer)
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        norm = nn.utils.clip_grad_norm_(parameters, self.config.clip_grad or math.inf)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.config.ema_decay:
            self._average(min(self.config.ema_decay, (1 + step) / (10 + step)))
        return torch.zeros_like(norm) if self.scaler.is_enabled() else norm  # it skips overflows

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
        """Give the model back, and let go of the process group so that its threads can stop."""
        self._undo.close()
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


@contextmanager
def _lone_image(model: nn.Module) -> Iterator[None]:
    """A batch norm that would see one value a channel uses its running statistics."""

    def choose(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm.training = inputs[0].numel() > inputs[0].shape[1]

    with modes_kept(model), ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
                hooks.enter_context(module.register_forward_pre_hook(choose))
        yield


def _match_strides(parameter: Tensor) -> RemovableHandle:
    """Autograd lets a gradient's strides differ on axes of length 1, as in a grey convolution.

    The fused AdamW of torch 2.3 and 2.4 refuses that, and DistributedDataParallel warns of it.
    """

    def matched(gradient: Tensor) -> Tensor:
        same = gradient.stride() == parameter.stride()
        return gradient if same else torch.empty_like(parameter).copy_(gradient)

    handle: RemovableHandle = parameter.register_hook(matched)
    return handle
