"""Speed and memory, measured after training with the variants taking turns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import TypeAdapter
from torch import Tensor

from graphattn.core.tensors.devices import pick_device
from graphattn.errors import counted
from graphattn.support.timing import interleaved, peak_memory
from graphattn.vision.compare.folder import Trial
from graphattn.vision.data.loading import Batches, Job
from graphattn.vision.models.store import load_classifier
from graphattn.vision.training import Config
from graphattn.vision.training.machine.device import device_for
from graphattn.vision.training.machine.world import cpu_threads
from graphattn.vision.training.preparation.task import open_task

ROUNDS = 5
SECONDS_A_VARIANT = 2.0


@dataclass(frozen=True)
class Cost:
    """Images a second, and the bytes at the peak of a forward and backward pass."""

    training: float
    inference: float
    memory: int


@dataclass(frozen=True)
class Costs:
    """`method` says how the figures were taken."""

    by_name: Mapping[str, Cost]
    method: str

    @classmethod
    def read(cls, path: Path) -> "Costs":
        """Nothing if the file is missing or damaged, as it is soon redone."""
        try:
            return TypeAdapter(cls).validate_json(path.read_bytes())
        except (FileNotFoundError, ValueError):
            return cls({}, "")


def measure_costs(trials: Sequence[Trial]) -> Costs:
    """Time each trial's trained model on real images, since a Top-k graph depends on both."""
    config = Config.from_dict(trials[0].entry.settings)
    device = pick_device(device_for(config))
    classifiers = {t.entry.name: load_classifier(t.path, backend=config.backend) for t in trials}
    images = open_task(config).train
    rows = np.arange(min(-(-config.batch_size // config.accumulate), len(images)))
    view = next(iter(classifiers.values())).preprocessing
    inputs, targets = (tensor.to(device) for tensor in Batches(images, view)[Job(rows)][:2])
    passes = {
        f"{kind} {name}": _pass(each.model.to(device), inputs, targets, config, kind == "training")
        for name, each in classifiers.items()
        for kind in ("training", "inference")
    }
    with cpu_threads(config.threads) as threads:
        times = interleaved(passes, device, rounds=ROUNDS, seconds=SECONDS_A_VARIANT * len(trials))
        costs = {
            name: Cost(
                len(inputs) / times[f"training {name}"].median,
                len(inputs) / times[f"inference {name}"].median,
                peak_memory(passes[f"training {name}"], device),
            )
            for name in classifiers
        }
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if device.type == "cpu":
        place = counted(threads, "CPU thread")
    return Costs(costs, f"batches of {len(inputs)} in {config.precision} on {place}")


def _pass(
    model: torch.nn.Module, inputs: Tensor, targets: Tensor, config: Config, training: bool
) -> Callable[[], None]:
    mixed, dtype = config.precision != "float32", getattr(torch, config.precision)

    def run() -> None:
        if model.training != training:
            model.train(training)
        precision = torch.autocast(inputs.device.type, dtype if mixed else None, enabled=mixed)
        with torch.set_grad_enabled(training), precision:
            logits = model(inputs)
        if training:
            F.cross_entropy(logits.float(), targets).backward()
            model.zero_grad()

    return run
