"""`graphattn bench`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphattn.cli import options
from graphattn.cli.console import show, show_json, show_table, tell
from graphattn.errors import check_choice

if TYPE_CHECKING:
    from graphattn.bench.contest import Row
    from graphattn.bench.measure import Timing


def command(
    target: Annotated[
        str, typer.Argument(help="A pattern (name or file), topk, topk-layer, or a model.")
    ] = "octagon",
    grid: Annotated[
        str | None,
        typer.Option(help="Sizes such as 28x40, or one for all axes; for a model, in pixels."),
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="The batch size.")] = None,
    heads: Annotated[int | None, typer.Option(min=1, help="The number of heads.")] = None,
    head_dim: Annotated[int | None, typer.Option(min=1, help="The size of a head.")] = None,
    bias: Annotated[bool, typer.Option(help="Give a pattern its position bias.")] = True,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
    backend: options.Backend = None,
    device: options.Device = None,
    seconds: Annotated[float, typer.Option(min=0, help="The least time to measure for.")] = 5,
    as_json: options.Json = False,
) -> None:
    """Time a pattern, Top-k or a model against its peers, after checking that they agree."""
    check_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
    sizes = None if grid is None else options.parse_grid(grid)

    import torch

    from graphattn.bench import contest, targets
    from graphattn.training.world import pick_device

    setup = contest.Setup(
        pick_device(device or "auto"),
        getattr(torch, dtype),
        batch,
        sizes,
        heads,
        head_dim,
        bias,
        backend or "auto",
    )
    chosen = targets.contest_for(target, setup)
    tell(f"checking and timing {len(chosen.contestants)} contestants")
    rows = contest.run(chosen, setup, rounds=5, seconds=seconds)
    machine = {"device": str(setup.device), "dtype": dtype, "threads": torch.get_num_threads()}
    if as_json:
        show_json({"title": chosen.title, **machine, "results": [_as_data(row) for row in rows]})
        return
    show(f"{chosen.title}\n{setup.device}, {dtype}, {machine['threads']} threads\n")
    _show_rows(rows)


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
    for row in rows:
        for note in row.notes:
            show(f"{row.name}: {note}")
