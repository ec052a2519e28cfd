import json

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import transformers as hf
from PIL import Image

import graphattn as ga
from graphattn.cli import main
from graphattn.core.graphs.builders.routed import recorded_budgets
from graphattn.errors import InputError
from graphattn.fronts.conversion.convert import builders_of
from graphattn.patterns import Pattern
from graphattn.vision import export as exporting
from graphattn.vision.export import export
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.models.classifier import ImageClassifier
from graphattn.vision.models.huggingface import HuggingFace

pytestmark = pytest.mark.skipif(torch.__version__ < "2.7", reason="export needs torch 2.7")

CLASSES = ("café", "猫", 'a "b", c')
VIEW = Preprocessing((20, 36), (0.4, 0.5, 0.6), (0.2, 0.25, 0.3), 0.9)
HOOK = Pattern.from_ascii("s s s .\n. U U s\n. . . s", border="slide")
PAT = {"depths": (2, 1), "heads": (2, 2), "pattern_stages": 1, "pattern": ["octagon", HOOK]}
MODELS = {"gha": ("gha_nano", {"depth": 1}), "pat": ("pat_nano", PAT)}


def write_run(folder, name, options):
    torch.manual_seed(0)
    model = ga.create_model(name, num_classes=3, img_size=VIEW.size, **options).eval()
    for parameter in model.parameters():  # fresh weights would leave the attention almost unseen
        parameter.data += 0.1 * torch.randn_like(parameter)
    ImageClassifier(model, CLASSES, VIEW).write(folder / "model.safetensors")
    return model


@pytest.mark.parametrize("family", [pytest.param("gha", marks=pytest.mark.slow), "pat"])
def test_the_file_stands_alone_and_computes_the_model(family, tmp_path, capsys):
    model = write_run(tmp_path, *MODELS[family])
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path)])
    assert "on a flat image" in capsys.readouterr().out

    path = tmp_path / "model.onnx"
    assert sorted(file.name for file in tmp_path.iterdir()) == [path.name, "model.safetensors"]
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert b"site-packages" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == list(CLASSES)
    steps = json.loads(metadata["preprocessing"])
    assert (steps["size"], steps["mean"], steps["crop"]) == ([20, 36], [0.4, 0.5, 0.6], 0.9)
    assert session.get_inputs()[0].shape == ["batch", 3, 20, 36]
    for images in (torch.randn(7, 3, 20, 36), torch.zeros(1, 3, 20, 36)):
        logits = session.run(["logits"], {"images": images.numpy()})[0]
        np.testing.assert_allclose(logits, model(images).detach(), atol=1e-4)


@pytest.mark.slow
def test_a_routed_vit_keeps_the_budgets_that_its_example_needs(tmp_path, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
    net = hf.Dinov2ForImageClassification(hf.Dinov2Config(**sizes, image_size=66, num_labels=3))
    net.save_pretrained(tmp_path / "hub")
    view = Preprocessing((66, 66), VIEW.mean, VIEW.std)
    model = HuggingFace(
        f"hf/{tmp_path}/hub", num_classes=3, img_size=(66, 66), in_chans=3, graph="routed"
    ).eval()
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    ImageClassifier(model, CLASSES, view).write(tmp_path / "model.safetensors")
    Image.effect_mandelbrot((66, 66), (-2, -1, 1, 1), 30).save(example := tmp_path / "a.png")
    with torch.no_grad(), recorded_budgets(builders_of(model)) as chosen:
        model(view.read(example))
    ((budgets,),) = chosen.values()
    assert 0 < budgets.max() < 33 * 33

    exported, as_onnx = [], exporting._as_onnx
    monkeypatch.setattr(exporting, "_as_onnx", lambda own: exported.append(own) or as_onnx(own))
    session = onnxruntime.InferenceSession(export(tmp_path, examples=[example]).path)
    assert "TopK" in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    assert builders_of(exported[0].model)[0].exact == budgets.max()
    logits = session.run(None, {"images": view.read(example).numpy()})[0]
    np.testing.assert_allclose(logits, exported[0].model(view.read(example)).detach(), atol=1e-2)


def test_the_check_sees_the_builders_of_a_converted_model():
    vit = timm.create_model("test_vit")
    assert len(exporting._builders(ga.convert(vit, layers=[0, 1]))) == 2
    assert not exporting._builders(ga.convert(vit, "window(3)"))


@ga.register_builder("test_export_drifting")
class Drifting(torch.nn.Module):
    def forward(self, q, k, grid):
        size = 2 if torch.compiler.is_exporting() else 3
        return ga.Graph.from_pattern(f"window({size})", grid)


@ga.register_builder("test_export_branching")
class Branching(torch.nn.Module):
    def forward(self, q, k, grid):
        return ga.Graph.from_pattern("window" if q.sum() > 0 else "cross", grid)


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        pytest.param("drifting", "differ from the model's", marks=pytest.mark.slow),
        ("branching", "not export"),
    ],
)
def test_a_failed_export_leaves_the_earlier_file(builder, message, tmp_path):
    options = {"depths": (1,), "heads": (2,), "pattern_stages": 1}
    write_run(tmp_path, "pat_nano", options | {"graph": f"test_export_{builder}"})
    (tmp_path / "model.onnx").write_bytes(b"earlier")
    with pytest.raises(InputError, match=message):
        export(tmp_path)
    assert (tmp_path / "model.onnx").read_bytes() == b"earlier"


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        export(tmp_path)
    write_run(tmp_path, *MODELS["gha"])
    with pytest.raises(InputError, match=r"must end in \.onnx"):
        export(tmp_path, tmp_path / "model.safetensors")
