"""A trained run as an ONNX file, checked in onnxruntime before it is written."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphattn.core.graphs.builders import KNN, Routed, TopK
from graphattn.core.graphs.builders.routed import recorded_budgets
from graphattn.errors import InputError
from graphattn.fronts.conversion.convert import builders_of
from graphattn.support.files import write_atomically
from graphattn.support.printing import hushed
from graphattn.version import __version__
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.models.classifier import ImageClassifier
from graphattn.vision.models.store import load_classifier

OPSET = 18
TRACED_BATCH = 2
TOLERANCE = 1e-4
PICKING_TOLERANCE = 1e-2  # rounding alone swaps two nearly tied scores, and then an edge differs
ROUTING_TOLERANCE = 5e-2  # there such a swap moves whole groups, and DINOv2's logits by 1%


@dataclass(frozen=True)
class Exported:
    """A written file. `differences` is the largest error in a logit for each kind of input."""

    path: Path
    input_shape: tuple[int, int, int]
    classes: tuple[str, ...]
    differences: dict[str, float]


def export(
    run: str | Path, output: str | Path | None = None, examples: Sequence[str | Path] = ()
) -> Exported:
    """Write a run's model as ONNX, from `images` `(batch, channels, height, width)` to `logits`.

    Args:
        run: A run folder, or its `model.safetensors`.
        output: An `.onnx` file. By default, `model.onnx` beside the model.
        examples: Images on which `Routed()` picks the budgets that the file keeps. By default, the
            generated ones of the check.

    Raises:
        InputError: The model does not export, or the file does not compute what the model does.
            Nothing is written then.
    """
    _check_tools()
    classifier = load_classifier(run)
    path = _destination(Path(run).expanduser(), output)
    _fix_budgets(classifier, examples)
    content = _as_onnx(classifier)
    differences = _verify(content, classifier)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    view = classifier.preprocessing
    return Exported(path, (view.channels, *view.size), classifier.classes, differences)


def _check_tools() -> None:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("export needs ONNX's packages: pip install 'graphattn[onnx]'")
    if not hasattr(torch.compiler, "is_exporting"):
        raise InputError(f"export needs torch 2.7 or newer, got {torch.__version__}")


def _destination(run: Path, output: str | Path | None) -> Path:
    if output is None:
        return run / "model.onnx" if run.is_dir() else run.with_suffix(".onnx")
    path = Path(output).expanduser()
    path = path / "model.onnx" if path.is_dir() else path
    if path.suffix.lower() != ".onnx":
        raise InputError(f"the output's name must end in .onnx, got {path}")
    return path


def _fix_budgets(classifier: ImageClassifier, examples: Sequence[str | Path]) -> None:
    """Give each layer that checks itself the largest budget that it picks on the examples."""
    view, builders = classifier.preprocessing, _builders(classifier.model)
    batches = [view.read(path) for path in examples] or _probes(view).values()
    if not any(isinstance(own, Routed) for own in builders):
        return
    with torch.no_grad(), recorded_budgets(builders) as chosen:
        for images in batches:
            classifier.model(images)
    for builder, budgets in chosen.items():
        builder.exact, builder.tolerance = int(budgets.max()), None


def _builders(model: nn.Module) -> list[nn.Module]:
    """Those that pick edges from the data."""
    modules = [*model.modules(), *builders_of(model)]
    return [module for module in modules if isinstance(module, TopK | KNN | Routed)]


def _as_onnx(classifier: ImageClassifier) -> bytes:
    import onnx
    from onnxscript import optimizer

    view = classifier.preprocessing
    try:
        # With a choice of attention kernels, the exporter's passes disagree about strides.
        with hushed(), sdpa_kernel(SDPBackend.MATH):
            program = torch.onnx.export(
                classifier.model,
                (torch.zeros(TRACED_BATCH, view.channels, *view.size),),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
                optimize=False,  # its rewriting takes time in the square of the operations
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300]
        raise InputError(f"this model does not export to ONNX: {reason}") from error
    assert program is not None
    with hushed():
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    graph = model.graph
    if foreign := {node.op_type for node in graph.node if node.domain not in ("", "ai.onnx")}:
        raise InputError(f"this model needs operators outside ONNX's standard: {sorted(foreign)}")
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")  # the exporter's notes hold paths of this machine
    model.producer_name, model.producer_version = "graphattn", __version__
    onnx.helper.set_model_props(model, _metadata(classifier))
    onnx.checker.check_model(model)
    content: bytes = model.SerializeToString()
    return content


def _metadata(classifier: ImageClassifier) -> dict[str, str]:
    view = classifier.preprocessing
    steps = asdict(view) | {"mode": view.mode, "scale": 1 / 255}
    return {
        "classes": json.dumps(classifier.classes),
        "preprocessing": json.dumps(steps),
        "model": classifier.describe()["model"]["name"],
    }


def _verify(content: bytes, classifier: ImageClassifier) -> dict[str, float]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session, differences = None, {}
    each = (_tolerance(builder) for builder in _builders(classifier.model))
    tolerance = max(each, default=TOLERANCE)
    for kind, images in _probes(classifier.preprocessing).items():
        with torch.no_grad():
            expected = classifier.model(images)
        try:
            session = session or onnxruntime.InferenceSession(
                content, options, providers=["CPUExecutionProvider"]
            )
            logits = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise InputError(f"onnxruntime cannot run the export on {kind}: {error}") from None
        same_shape = logits.shape == expected.shape
        differences[kind] = float((logits - expected).abs().max()) if same_shape else torch.inf
        allowed = tolerance * max(1.0, float(expected.abs().max()))
        if not differences[kind] <= allowed:
            raise InputError(
                f"the export's logits differ from the model's by {differences[kind]:.2g} on "
                f"{kind}, where {allowed:.2g} is allowed, so nothing was written"
            )
    return differences


def _tolerance(builder: nn.Module) -> float:
    return ROUTING_TOLERANCE if isinstance(builder, Routed) else PICKING_TOLERANCE


def _probes(view: Preprocessing) -> dict[str, Tensor]:
    """Batches of other sizes than the traced one. A flat image makes scores tie."""
    generator = torch.Generator().manual_seed(0)
    blobs = torch.rand(TRACED_BATCH + 1, view.channels, 6, 6, generator=generator)
    smooth = F.interpolate(blobs, view.size, mode="bilinear")
    varied = 0.8 * smooth + 0.2 * torch.rand(smooth.shape, generator=generator)
    return {
        f"a batch of {len(varied)}": view.standardize(varied),
        "a flat image": view.standardize(torch.ones_like(varied[:1])),
    }
