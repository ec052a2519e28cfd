"""What `graphattn.train` takes, returns and raises."""

from graphattn.vision.training import Outcome, Reporter, Stopped

__all__ = ["Outcome", "Reporter", "Stopped"]
