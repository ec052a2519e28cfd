"""`graphattn models`."""

from graphattn.cli import options
from graphattn.cli.console import show_json, show_table
from graphattn.errors import by


def command(as_json: options.Json = False) -> None:
    """List the presets, with their sizes."""
    import torch

    from graphattn.vision.models import PRESETS, create_model
    from graphattn.vision.models.size import count_macs, count_parameters

    rows = []
    for name, settings in PRESETS.items():
        with torch.device("meta"):
            model = create_model(name)
        size = settings.img_size
        rows.append(
            (name, size, model.num_classes, count_parameters(model), count_macs(model, (3, *size)))
        )
    if as_json:
        keys = ("name", "img_size", "classes", "parameters", "multiply_adds")
        show_json([dict(zip(keys, row, strict=True)) for row in rows])
        return
    show_table(
        ("model", "input", "classes", "parameters", "multiply-adds"),
        [
            (name, by(size), f"{classes:,}", f"{parameters / 1e6:.2f} M", f"{macs / 1e9:.3f} G")
            for name, size, classes, parameters, macs in rows
        ],
        "<>>>>",
    )
