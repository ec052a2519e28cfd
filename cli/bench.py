"""`graphattn bench`."""

from __future__ import annotations

from collections.abc import Sequence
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
            help="A pattern (name or file); masks, pyg or natten, which are tables; topk, "
            "topk-layer, knn, routed, max-relative, power-law, an .npz of edges or a model; or a "
            "pretrained model as hf/OWNER/NAME or timm/NAME."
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
    tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, help="A length for masks or a text model. Repeatable."),
    ] = None,
    train: Annotated[
        bool, typer.Option("--train", help="Time a text model's backward pass too.")
    ] = False,
    edges: Annotated[
        list[Path] | None, typer.Option(help="An .npz of edges for pyg. Repeatable.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Keep a table's rows that have this text. Repeatable.")
    ] = None,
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
    if target.startswith(bench_vit.PREFIXES) and not tokens:
        others = grid, batch, heads, head_dim, op, dropout, mask, within, edges, only, train
        if any(others) or not bias:
            raise InputError(
                f"{target} has its own layers; it takes --image, --size and --exact, or --tokens"
            )
        machine_options = backend or "auto", device or "auto", dtype
        bench_vit.run(target, image or (), size, exact or (), *machine_options, as_json)
        return
    if image or size or exact:
        raise InputError("--image, --size and --exact are for a ViT, as hf/OWNER/NAME or timm/NAME")
    sizes = None if grid is None else options.parse_grid(grid)

    import torch

    from graphattn.bench import contest, targets
    from graphattn.core.tensors.devices import check_device_has, pick_device

    setup = contest.Setup(
        device=pick_device(device or "auto"),
        dtype=getattr(torch, dtype),
        batch=batch,
        grid=sizes,
        heads=heads,
        head_dim=head_dim,
        bias=bias,
        backend=backend or "auto",
        op=op,
        dropout=dropout,
        mask=mask,
        within=within,
        tokens=tuple(tokens or ()),
        train=train,
        edges=tuple(edges or ()),
    )
    check_device_has(setup.device, dtype, dtype_flag="--dtype ")
    table = targets.table_for(target, setup)
    machine = {"device": str(setup.device), "dtype": dtype, "threads": torch.get_num_threads()}
    results: dict[str, list[Row]] = {}
    data = []
    for name in _chosen(list(table), only or ()):
        made = table[name]()
        tell(f"checking and timing {name}")
        results[name] = rows = contest.run(made, setup, seconds)
        data.append({"title": made.title, **machine, "results": [_as_data(row) for row in rows]})
        if not as_json:
            show(made.title)
            _show_rows(rows)
        del made  # or its tensors would outlive the making of the next
    if as_json:
        show_json(data if len(table) > 1 else data[0])
    else:
        if len(results) > 1:
            _show_summary(results)
        show(f"On {setup.device}, in {dtype}, with {machine['threads']} threads.")
        show("Median ± interquartile range; a ratio above 1 is slower than the first row.")
        show("Memory is torch's: the peak with backward, and what is kept for backward.")
    if differing := [row.name for rows in results.values() for row in rows if row.differs]:
        tell(f"error: graphattn's results differ from those of {', '.join(differing)}")
        raise typer.Exit(1)


def _chosen(names: list[str], texts: Sequence[str]) -> list[str]:
    for text in texts:
        if not any(text.lower() in name.lower() for name in names):
            raise InputError(f"--only {text!r} is in none of the rows: {'; '.join(names)}")
    return [name for name in names if any(text.lower() in name.lower() for text in texts or [""])]


def _as_data(row: Row) -> dict[str, Any]:
    def milliseconds(timing: Timing | None) -> dict[str, float] | None:
        if timing is None:
            return None
        return {"median_ms": 1e3 * timing.median, "spread_ms": 1e3 * timing.spread}

    return vars(row) | {
        "forward": milliseconds(row.forward),
        "backward": milliseconds(row.backward),
    }


def _show_rows(rows: list[Row]) -> None:
    header = ("", "forward ms", "ratio", "with backward ms", "ratio", "peak MB", "kept MB")
    table = [
        (
            row.name + ("" if row.same_result else " *"),
            _milliseconds(row.forward),
            _ratio(row.forward, rows[0].forward),
            _milliseconds(row.backward),
            _ratio(row.backward, rows[0].backward),
            _megabytes(row.peak_bytes),
            _megabytes(row.kept_bytes),
        )
        for row in rows
    ]
    show_table(header, table, "<>>>>>>")
    if not all(row.same_result for row in rows):
        show("* computes something else, and is there for scale.")
    for path in rows[0].paths:
        show(f"{rows[0].name} ran {path}")
    for row in rows:
        for note in row.notes:
            show(f"{row.name}: {note}")
    show()


def _show_summary(results: dict[str, list[Row]]) -> None:
    """A line for each contest: our time, and that of its fastest peer over ours."""

    def against_fastest(rows: list[Row], column: str) -> tuple[str, str, str]:
        ours, *peers = rows
        timed = [peer for peer in peers if getattr(peer, column)]
        rivals = [peer for peer in timed if peer.same_result] or timed
        own = getattr(ours, column)
        if not rivals:
            return _milliseconds(own), "-", ""
        fastest = min(rivals, key=lambda peer: getattr(peer, column).median)
        name = fastest.name + ("" if fastest.same_result else " *")
        return _milliseconds(own), _ratio(getattr(fastest, column), own), name

    header = ("", "forward ms", "ratio", "of", "with backward ms", "ratio", "of")
    table = [
        (name, *against_fastest(rows, "forward"), *against_fastest(rows, "backward"))
        for name, rows in results.items()
    ]
    show_table(header, table, "<>><>><")
    show()


def _milliseconds(timing: Timing | None) -> str:
    return f"{1e3 * timing.median:.2f} ± {1e3 * timing.spread:.2f}" if timing else "-"


def _ratio(timing: Timing | None, ours: Timing | None) -> str:
    return f"{timing.over(ours):.2f}×" if timing and ours else "-"


def _megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:.1f}"
