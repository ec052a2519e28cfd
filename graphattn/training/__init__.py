"""Training, resuming, evaluating and predicting, as the command line does them."""

from graphattn.training.config import Config
from graphattn.training.config_files import load_config
from graphattn.training.inference import evaluate, predict
from graphattn.training.outcome import Outcome
from graphattn.training.reporter import Reporter
from graphattn.training.runs import resume, train
from graphattn.training.stopping import Stopped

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
