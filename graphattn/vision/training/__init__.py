"""Training, resuming, evaluating and predicting, as the command line does them."""

from graphattn.vision.training.inference import evaluate, predict
from graphattn.vision.training.machine.stopping import Stopped
from graphattn.vision.training.reporter import Reporter
from graphattn.vision.training.runs import resume, train
from graphattn.vision.training.settings.config import Config
from graphattn.vision.training.settings.files import load_config
from graphattn.vision.training.storage.outcome import Outcome

__all__ = [
    "Config",
    "Outcome",
    "Reporter",
    "Stopped",
    "evaluate",
    "load_config",
    "predict",
    "resume",
    "train",
]
