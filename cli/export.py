"""`graphattn export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from graphattn.cli.console import show, tell
from graphattn.cli.options import Run


def command(
    run: Run,
    output: Annotated[
        Path | None, Option(help="An .onnx file. By default, model.onnx in the run's folder.")
    ] = None,
    example: Annotated[
        list[Path] | None, Option(help="An image on which routing picks its budgets. Repeatable.")
    ] = None,
) -> None:
    """Write a run's model as ONNX, after checking the file in onnxruntime."""
    from graphattn.vision.export import export

    tell(f"Exporting {run}")
    done = export(run, output, example or ())
    shape = ", ".join(map(str, done.input_shape))
    show(
        f"Wrote {done.path} ({done.path.stat().st_size / 1e6:.1f} MB): "
        f"images (batch, {shape}) to logits (batch, {len(done.classes)})."
    )
    checks = " and ".join(f"{gap:.1e} on {kind}" for kind, gap in done.differences.items())
    show(f"In onnxruntime its logits differ from the model's by at most {checks}.")
