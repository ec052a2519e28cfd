"""AdamW, its schedule, and its state by parameter name."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW

from graphattn.training.config import Config


def make_optimizer(model: Any, config: Config) -> AdamW:
    """No decay on biases, norms and the tables that the model names."""
    exempt = model.no_weight_decay()
    groups: list[dict[str, Any]] = [
        {"params": [], "weight_decay": decay} for decay in (config.weight_decay, 0.0)
    ]
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups[parameter.ndim <= 1 or name in exempt]["params"].append(parameter)
    device = next(model.parameters()).device.type
    fused = device == "cuda" or (device == "cpu" and torch.__version__ >= "2.4")
    return AdamW(groups, config.lr, config.betas, fused=fused, foreach=not fused)


def learning_rate(config: Config, step: int, steps: int) -> float:
    """A linear warm-up, then a cosine, for `step` of `steps` counted from 0."""
    warmup = int(config.warmup * steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return config.min_lr + (config.lr - config.min_lr) * cosine


def optimizer_state(optimizer: AdamW, model: nn.Module) -> dict[str, Tensor]:
    """Tensors named `PARAMETER/exp_avg` and so on."""
    return {
        f"{name}/{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def load_optimizer_state(optimizer: AdamW, model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """The inverse of `optimizer_state`."""
    for path, value in state.items():
        name, _, key = path.rpartition("/")
        parameter = model.get_parameter(name)
        if key == "step":
            value = value.to(parameter.device if optimizer.defaults["fused"] else "cpu", copy=True)
        else:
            value = torch.empty_like(parameter).copy_(value)  # the fused kernel needs its strides
        optimizer.state[parameter][key] = value
