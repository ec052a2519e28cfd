"""The optimiser, its schedule, and its state by parameter name."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from graphattn.vision.models.parts import hidden_matrices
from graphattn.vision.training.learning.muon import Muon
from graphattn.vision.training.settings.config import Config


def make_optimizer(model: Any, head: nn.Module | None, config: Config) -> Optimizer:
    """No decay on biases, norms and the tables that the model names."""
    exempt: set[str] = getattr(model, "no_weight_decay", set)()
    hidden = hidden_matrices(model, head) if config.optimizer == "muon" else set()
    groups: list[dict[str, Any]] = [
        {"params": [], "weight_decay": decay} for decay in (config.weight_decay, 0.0)
    ]
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matrices = []
    for name, parameter in trained.items():
        if parameter in hidden and name not in exempt:
            matrices.append(parameter)
        else:
            groups[parameter.ndim <= 1 or name in exempt]["params"].append(parameter)
    fused = all(map(_fuses, trained.values()))
    adamw = AdamW(groups, config.lr, config.betas, fused=fused, foreach=not fused)
    return Muon(matrices, adamw) if matrices else adamw


def _fuses(parameter: Tensor) -> bool:
    """The fused kernel walks a weight and its gradient through memory side by side."""
    device = parameter.device.type
    has_kernel = device == "cuda" or (device == "cpu" and torch.__version__ >= "2.4")
    return has_kernel and parameter.is_floating_point() and parameter.is_contiguous()


def learning_rate(config: Config, step: int, steps: int) -> float:
    """A linear warm-up, then the schedule's decay, for `step` of `steps` counted from 0."""
    warmup = int(config.warmup * steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    if config.schedule == "cosine":
        share = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:
        share = (steps - step) / (steps - warmup)
    return config.min_lr + (config.lr - config.min_lr) * share


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> dict[str, Tensor]:
    """Tensors named `PARAMETER/exp_avg` and so on."""
    return {
        f"{name}/{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def load_optimizer_state(
    optimizer: Optimizer, model: nn.Module, state: Mapping[str, Tensor]
) -> None:
    """The inverse of `optimizer_state`. A weight that had the other optimiser starts afresh."""
    matrices = set(optimizer.param_groups[-1]["params"] if isinstance(optimizer, Muon) else ())
    for path, value in state.items():
        name, _, key = path.rpartition("/")
        parameter = model.get_parameter(name)
        if (key == "momentum") != (parameter in matrices):
            continue
        if key == "step":
            value = value.to(parameter.device if optimizer.defaults["fused"] else "cpu", copy=True)
        else:
            value = torch.empty_like(parameter).copy_(value)  # the fused kernel needs its strides
        optimizer.state[parameter][key] = value
