"""The two model families and their presets."""

from graphattn.vision.models.presets import PRESETS, create_model, preset_name

__all__ = ["PRESETS", "create_model", "preset_name"]
