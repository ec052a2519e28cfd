"""`graphattn bench` on a pretrained ViT: speed against closeness to its own features."""

from collections.abc import Sequence
from pathlib import Path

from graphattn.cli import options
from graphattn.cli.console import show, show_json, show_table, tell
from graphattn.errors import InputError, by

PREFIXES = ("hf/", "timm/")
USUAL_PATCHES = 74
"""A side of the default size. At 14 pixels a patch, that is 1,036."""


def run(
    name: str,
    images: Sequence[Path],
    size: str | None,
    exacts: Sequence[int],
    backend: str,
    device: str,
    dtype: str,
    as_json: bool,
) -> None:
    if not images:
        raise InputError(f"{name} is measured on your own images; give --image photo.jpg")
    sides = None if size is None else options.parse_grid(size)
    if sides is not None and len(sides) > 2:
        raise InputError(f"--size is a side or HEIGHTxWIDTH, got {size}")

    import torch

    from graphattn.bench import pretrained
    from graphattn.core.tensors.devices import check_device_has, pick_device

    check_device_has(chosen := pick_device(device), dtype, dtype_flag="--dtype ")
    vit = pretrained.ViT(name, chosen, getattr(torch, dtype))
    sides = sides or tuple(USUAL_PATCHES * step for step in vit.patch)
    pixels = sides[0], sides[-1]
    title = f"{name}, {by(pixels)} pixels, {by(vit.grid(pixels))} patches"
    tell(f"running {title}")
    rows = pretrained.compare(vit, images, pixels, exacts, backend)
    machine = {"device": str(vit.device), "dtype": dtype, "threads": torch.get_num_threads()}
    if as_json:
        results = [
            row._asdict()
            | {"seconds": {"median": row.seconds.median, "spread": row.seconds.spread}}
            for row in rows
        ]
        show_json({"title": title, **machine, "results": results})
        return
    show(f"{title}\n{vit.device}, {dtype}, {machine['threads']} threads\n")
    table = [
        (
            row.name,
            f"{row.seconds.median:.3f} ± {row.seconds.spread:.3f}",
            f"{row.speed:.2f}×",
            *(
                "-" if cosine is None else f"{cosine:.3f}"
                for cosine in (row.patches, row.worst_image, row.class_token)
            ),
        )
        for row in rows
    ]
    header = "", "seconds", "speed", "patch cosine", "worst image's", "class token's"
    show_table(header, table, "<>>>>>")
    show("\nThe cosines are with the original's features. Seconds are the median")
    show("and the interquartile range, end to end, with the same linear layers in every row.")
