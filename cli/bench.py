"""`graphattn bench`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphattn.cli import bench_vit, options
from graphattn.cli.console import show, show_json, show_table, tell
from graphattn.errors import InputError, check_choice, check_probability

if TYPE_CHECKING:
    from graphattn.bench.contest import Row
    from graphattn.support.timing import Timing


def command(
    target: Annotated[
        str,
        typer.Argument(
            help="A pattern (name or file), topk, topk-layer, knn, routed, power-law, an .npz "
            "of edges, a model, or a pretrained ViT as hf/OWNER/NAME or timm/NAME."
        ),
    ] = "octagon",
    grid: Annotated[
        str | None,
        typer.Option(help="Sizes such as 28x40, or one for all axes; for a model, in pixels."),
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="The batch size.")] = None,
    heads: Annotated[int | None, typer.Option(min=1, help="The number of heads.")] = None,
    head_dim: Annotated[int | None, typer.Option(min=1, help="The size of a head.")] = None,
    bias: Annotated[bool, typer.Option(help="Give a pattern its position bias.")] = True,
    op: Annotated[
        str | None, typer.Option(help="dot, gat, gcn or gin. A pattern or topk is then a layer.")
    ] = None,
    dropout: Annotated[float, typer.Option(help="Attention dropout; likewise.")] = 0.0,
    mask: Annotated[
        bool, typer.Option("--mask", help="Pad up to a quarter of each sample; likewise.")
    ] = False,
    within: Annotated[str | None, typer.Option(help="A pattern that Top-k picks within.")] = None,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
    backend: options.Backend = None,
    device: options.Device = None,
    seconds: Annotated[float, typer.Option(min=0, help="The least time to measure for.")] = 5,
    image: Annotated[
        list[Path] | None, typer.Option(help="A photograph for a pretrained ViT. Repeatable.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="Its size there: a side or HEIGHTxWIDTH, in pixels.")
    ] = None,
    exact: Annotated[
        list[int] | None, typer.Option(min=1, help="A value of Routed(exact) to try. Repeatable.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Time a graph or a model against its peers. Exits with 1 if their results differ."""
    check_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
    check_probability("--dropout", dropout)
    if target.startswith(bench_vit.PREFIXES):
        if any((grid, batch, heads, head_dim, op, dropout, mask, within, not bias)):
            raise InputError(f"{target} has its own layers; it takes --image, --size and --exact")
        machine_options = backend or "auto", device or "auto", dtype
        bench_vit.run(target, image or (), size, exact or (), *machine_options, as_json)
        return
    if image or size or exact:
        raise InputError("--image, --size and --exact are for hf/OWNER/NAME and timm/NAME")
    sizes = None if grid is None else options.parse_grid(grid)

    import torch

    from graphattn.bench import contest, targets
    from graphattn.core.tensors.devices import check_device_has, pick_device

    setup = contest.Setup(
        pick_device(device or "auto"),
        getattr(torch, dtype),
        batch,
        sizes,
        heads,
        head_dim,
        bias,
        backend or "auto",
        op,
        dropout,
        mask,
        within,
    )
    check_device_has(setup.device, dtype, dtype_flag="--dtype ")
    chosen = targets.contest_for(target, setup)
    tell(f"checking and timing {len(chosen.contestants)} contestants")
    rows = contest.run(chosen, setup, rounds=5, seconds=seconds)
    machine = {"device": str(setup.device), "dtype": dtype, "threads": torch.get_num_threads()}
    if as_json:
        show_json({"title": chosen.title, **machine, "results": [_as_data(row) for row in rows]})
    else:
        show(f"{chosen.title}\n{setup.device}, {dtype}, {machine['threads']} threads\n")
        _show_rows(rows)
    if differing := [row.name for row in rows if row.differs]:
        tell(f"error: graphattn's results differ from those of {', '.join(differing)}")
        raise typer.Exit(1)


def _as_data(row: Row) -> dict[str, Any]:
    def milliseconds(timing: Timing | None) -> dict[str, float] | None:
        return timing and {"median_ms": 1e3 * timing.median, "spread_ms": 1e3 * timing.spread}

    return vars(row) | {
        "forward": milliseconds(row.forward),
        "backward": milliseconds(row.backward),
    }


def _show_rows(rows: list[Row]) -> None:
    def timed(timing: Timing | None, ours: Timing | None) -> tuple[str, str]:
        if timing is None or ours is None:
            return "-", "-"
        shown = f"{1e3 * timing.median:.2f} ± {1e3 * timing.spread:.2f}"
        return shown, f"{timing.median / ours.median:.2f}×"

    header = ("", "forward ms", "ratio", "with backward ms", "ratio", "peak MB", "kept MB")
    table = [
        (
            row.name + ("" if row.same_result else " *"),
            *timed(row.forward, rows[0].forward),
            *timed(row.backward, rows[0].backward),
            *(
                "-" if size is None else f"{size / 1e6:.1f}"
                for size in (row.peak_bytes, row.kept_bytes)
            ),
        )
        for row in rows
    ]
    show_table(header, table, "<>>>>>>")
    show("\nMedian ± interquartile range; a ratio above 1 is slower than graphattn.")
    show("Memory is torch's: the peak with backward, and what is kept for backward.")
    if not all(row.same_result for row in rows):
        show("* computes something else, and is there for scale.")
    for path in rows[0].paths:
        show(f"{rows[0].name} ran {path}")
    for row in rows:
        for note in row.notes:
            show(f"{row.name}: {note}")
