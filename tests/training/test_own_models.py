"""What is saved, loaded, resumed or frozen is the user's model."""

import copy
import json

import numpy as np
import pytest
import torch
from PIL import Image
from samples import CLASSES, QUICK, TINY, At, ctrl_c, net, picture, results, small_config
from torch import nn
from torch.nn import functional as F

import graphattn as ga
from graphattn.errors import InputError
from graphattn.vision.models.store import read_model_file
from graphattn.vision.training import Stopped, evaluate, resume, train
from graphattn.vision.training.preparation.resolve import resolve
from graphattn.vision.training.preparation.task import open_task

timm, transformers = map(pytest.importorskip, ("timm", "transformers"))
pytest.importorskip("graphattn.timm")

SIZE = {"size": 16}
MOMENTS = {"mean": 0.5, "std": 0.5}


def vit(**options):
    return timm.create_model("test_vit", num_classes=3, img_size=32, **options)


def eva():
    return timm.create_model("eva02_tiny_patch14_224", num_classes=3, img_size=56)


def from_hub(hub, kind=transformers.AutoModelForImageClassification, **options):
    return kind.from_pretrained(hub, **options)


def round_trip(model, file, **arguments):
    """`model` must come back without its code."""
    ga.save(model, file, **arguments)
    loaded = ga.load(file, backend=getattr(model, "backend", "auto"))
    images = torch.randn(2, loaded.preprocessing.channels, *loaded.preprocessing.size)
    output = model.eval()(images)
    torch.testing.assert_close(loaded(images), getattr(output, "logits", output), atol=1e-4, rtol=0)
    return loaded


def with_new_head():
    model = timm.create_model("test_resnet", in_chans=1, drop_path_rate=0.1)
    model.fc = nn.Linear(model.fc.in_features, 3)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: vit(drop_path_rate=0.2, dynamic_img_size=True),
        with_new_head,
        lambda: timm.create_model("test_convnext", num_classes=3),
        lambda: timm.create_model("test_efficientnet", num_classes=3),
        lambda: timm.create_model("pat_nano", num_classes=3, drop_rate=0.1, backend="torch"),
        lambda: ga.create_model(**TINY, op="gin", pattern=["cross"], backend="torch"),
    ],
)
def test_a_stock_model_is_stored_by_name(tmp_path, make):
    round_trip(make(), tmp_path / "m.st")


@pytest.mark.parametrize("graph", ["routed", ga.Routed(512), "window(1)"])
@pytest.mark.parametrize("library", ["timm", "transformers", "a file"])
def test_a_conversion_is_stored(hub, tmp_path, library, graph):
    model = from_hub(hub) if library == "transformers" else vit(dynamic_img_size=True)
    model = round_trip(model, tmp_path / "m.st") if library == "a file" else model
    converted = ga.convert(model, graph, layers=[1], backend="torch")
    converted.backend = "torch"
    loaded = round_trip(converted, tmp_path / "m.st")
    assert [graph is not None for graph in loaded.spec()["conversion"][:2]] == [False, True]
    assert round_trip(loaded, tmp_path / "again.st").spec() == loaded.spec()


def test_a_folder_that_was_saved_converted_trains_converted(hub, data, tmp_path):
    ga.convert(from_hub(hub), "window(2)").save_pretrained(hub)
    config = small_config(data, model=f"hf/{hub}", pretrained=True)
    assert None not in train(config, tmp_path / "run").model.spec()["conversion"]


@pytest.mark.slow
def test_a_converted_eva_is_trained_and_stays_converted(data, tmp_path):
    model = ga.convert(eva(), "window(2)", backend="torch")
    ga.train(model, data, tmp_path, **QUICK | {"epochs": 1, "optimizer": "adamw"})
    loaded, images = ga.load(tmp_path, backend="torch"), torch.randn(2, 3, 56, 56)
    torch.testing.assert_close(loaded(images), model(images))
    assert None not in loaded.spec()["conversion"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model.blocks[0].mlp, "act", nn.GELU("tanh")),
        lambda model: setattr(model.norm, "eps", 1e-5),
        lambda model: setattr(model, "global_pool", "max"),
        lambda model: model.head.register_forward_hook(lambda _, x, y: y.clamp(max=99)),
        lambda model: setattr(model.pos_drop, "forward", lambda x: x.clamp(max=99)),
    ],
)
def test_an_edit_that_no_probe_shows_needs_the_users_code(tmp_path, edit):
    edit(model := vit())
    with pytest.warns(UserWarning, match="only your code can build this VisionTransformer"):
        ga.save(model, tmp_path / "m.st")
    with pytest.raises(InputError, match="VisionTransformer of your own"):
        ga.load(tmp_path / "m.st")


class Probe(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.head, self.backbone = nn.Linear(16, 3), backbone

    def forward(self, images):
        return self.head(self.backbone(images).last_hidden_state[:, 0])


def test_transformers_models_keep_their_normalisation_and_labels(hub, data, tmp_path):
    labels = dict(enumerate(["palace", "crane", "crane"]))
    model = from_hub(hub, id2label=labels, ignore_mismatched_sizes=True)
    loaded = round_trip(model, tmp_path / "m.st")
    assert loaded.classes == ("palace", "crane", "crane (2)")
    nested = Probe(from_hub(hub, transformers.AutoModel))
    trained = [
        ga.train(each, data, tmp_path / name, img_size=16, **QUICK).model
        for name, each in (("a", model), ("b", nested))
    ]
    for each in (loaded, *trained):
        assert (each.preprocessing.mean, each.preprocessing.std) == ((0.1, 0.2, 0.3), (0.4,) * 3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": 16}),
        ("DeiT", {"size": 24, "crop_size": 16}),
        ("Bit", {"size": {"shortest_edge": 24}, "crop_size": 16}),
        ("ConvNext", {"size": {"shortest_edge": 16}, "crop_pct": 2 / 3}),
        ("MobileViT", {"size": {"shortest_edge": 24}, "crop_size": 16}),
        ("EfficientNet", {"size": 16, "rescale_offset": True, "rescale_factor": 2 / 255}),
        ("Perceiver", {"size": 16, "crop_size": 24}),
    ],
)
def test_a_file_is_read_as_the_image_processor_declares(hub, data, tmp_path, kind, options):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    processor.save_pretrained(hub)
    image = Image.fromarray(picture(1, size=(3, 4)) * np.uint8([1, 2, 3])).resize((96, 48))
    expected = processor(image, return_tensors="pt")["pixel_values"]
    ga.save(from_hub(hub), tmp_path / "m.st")
    config = small_config(data, model=f"hf/{hub}", pretrained=True, backend="auto")
    started = resolve(config, open_task(config))[1].preprocessing
    for view in (ga.load(tmp_path / "m.st").preprocessing, started):
        assert (view.read(image) - expected).abs().max() < 0.1 * expected.std()


def test_timms_crop_goes_with_its_weights_and_never_cuts_a_datasets_tensors(data, tmp_path):
    model = timm.create_model("test_resnet", num_classes=3)
    tensors = [(torch.rand(3, 8, 8), n % 3) for n in range(12)]

    def crop(data, name, **settings):
        copied, settings = copy.deepcopy(model), QUICK | {"epochs": 1, "img_size": 8} | settings
        return ga.train(copied, data, tmp_path / name, **settings).model.preprocessing.crop

    assert crop(data, "a", pretrained=True) == model.pretrained_cfg["crop_pct"] < 1
    assert crop(data, "b") == crop(tensors, "c", pretrained=True) == 1
    assert round_trip(model, tmp_path / "m.st").preprocessing.crop < 1
    assert round_trip(model, tmp_path / "m.st", preprocessing=SIZE).preprocessing.crop == 1


def test_a_tower_that_has_lost_its_source_asks_for_its_normalisation(data, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["intermediate_size"] = 16
    config = transformers.CLIPConfig(
        text_config=sizes, vision_config=sizes | {"image_size": 16, "patch_size": 4}
    )
    transformers.CLIPModel(config).save_pretrained(tmp_path / "clip")
    tower = transformers.CLIPModel.from_pretrained(tmp_path / "clip").vision_model
    with pytest.raises(InputError, match="declares no normalisation"):
        ga.train(Probe(tower), data, tmp_path / "run", img_size=16, **QUICK)


def test_a_module_gets_the_channels_that_it_runs_on(data, tmp_path):
    adapted = nn.Sequential(nn.Conv2d(1, 3, 1), timm.create_model("test_resnet", num_classes=3))
    assert ga.train(adapted, data, tmp_path, **QUICK).model.preprocessing.channels == 1


def test_a_pretrained_model_without_a_normalisation_asks_for_it(hub, data, tmp_path):
    (hub / "preprocessor_config.json").unlink()
    model = from_hub(hub, num_labels=3, ignore_mismatched_sizes=True)
    for call in (
        lambda: ga.save(model, tmp_path / "m.st"),
        lambda: ga.train(model, data, tmp_path / "a", **QUICK),
        lambda: ga.train(net(), data, tmp_path / "a", pretrained=True, **QUICK),
    ):
        with pytest.raises(InputError, match="declares no normalisation; give preprocessing="):
            call()
    outcome = ga.train(model, data, tmp_path / "a", preprocessing=MOMENTS, **QUICK)
    assert outcome.model.preprocessing.std == (0.5,) * 3


@pytest.mark.parametrize("name", ["", "model.safetensors", "checkpoint.safetensors"])
def test_save_replaces_no_file_of_a_run(trained, name):
    before = results(trained)
    with pytest.raises(InputError, match="belongs to a run"):
        ga.save(ga.create_model(**TINY), trained / name)
    assert results(trained) == before


def test_save_replaces_no_weights_of_another_library(hub):
    with pytest.raises(InputError, match="another library's"):
        ga.save(ga.create_model(**TINY), hub)


class HeadFirst(nn.Module):
    def __init__(self, activation=F.relu):
        super().__init__()
        self.head, self.body, self.spare = nn.Linear(8, 3), net(8), nn.Linear(8, 3)
        self.activation = activation

    def forward(self, images):
        features = self.activation(self.body(images))
        logits = self.head(features).log_softmax(1)
        self.spare(features)
        return logits


def with_tanh():
    model = net()
    model[2] = nn.Tanh()
    return model


@pytest.mark.parametrize(
    ("make", "edited", "message"),
    [
        (net, with_tanh, r"2 was ReLU\(\) and is Tanh\(\)"),
        (HeadFirst, lambda: HeadFirst(torch.tanh), "computes other logits"),
    ],
)
def test_a_resume_refuses_an_edited_module(data, tmp_path, make, edited, message):
    first, module = ga.train(make(), data, tmp_path, resume=True, **QUICK), edited()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(InputError, match=message):
        ga.train(module, data, tmp_path, resume=True, **QUICK)
    torch.testing.assert_close(module.state_dict(), before)
    assert ga.train(make(), data, tmp_path, resume=True, **QUICK).history == first.history


def changed(module, data, folder, **settings):
    before = copy.deepcopy(module.state_dict())
    ga.train(module, data, folder, **QUICK | settings)
    return {key for key, value in module.state_dict().items() if not value.equal(before[key])}


FREEZE = {"freeze": True, "pretrained": True, "preprocessing": MOMENTS}


def test_freeze_trains_the_layer_that_makes_the_logits(data, tmp_path):
    assert changed(HeadFirst(), data, tmp_path, **FREEZE) == {"head.weight", "head.bias"}


@pytest.mark.parametrize("width", [3, 8])
def test_freeze_is_refused_where_no_layer_does(data, tmp_path, width):
    class Cosine(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.centres = net(width), nn.Parameter(torch.randn(3, width))

        def forward(self, images):
            return F.normalize(self.body(images)) @ self.centres.T

    with pytest.raises(InputError, match=r"get_classifier\(\)"):
        changed(Cosine(), data, tmp_path, **FREEZE)


def test_a_backbone_that_is_frozen_and_in_eval_mode_stays_as_it_was(data, tmp_path):
    def make():
        torch.manual_seed(0)
        model = HeadFirst()
        model.body.requires_grad_(False).eval()
        return model

    assert changed(make(), data, tmp_path / "whole") == {"head.weight", "head.bias"}
    with pytest.raises(Stopped):
        ga.train(make(), data, tmp_path / "run", **QUICK | {"reporter": At(1, ctrl_c)})
    ga.train(make(), data, tmp_path / "run", resume=True, **QUICK)
    assert results(tmp_path / "run") == results(tmp_path / "whole")
    assert "1.running_mean" in changed(net().eval(), data, tmp_path / "loaded")
    (model := net())[1].eval()
    assert "1.running_mean" not in changed(model, data, tmp_path / "norm")
    (model := HeadFirst()).body.eval()
    assert "body.1.running_mean" in changed(model, data, tmp_path / "fine-tuned")
    (model := HeadFirst()).body.eval()
    model.body.forward = torch.no_grad()(model.body.forward)
    assert changed(model, data, tmp_path / "no_grad") == {"head.weight", "head.bias"}


class TakesADict(Probe):
    def forward(self, batch):
        return self.backbone(batch.get("image"))


@pytest.mark.filterwarnings("ignore:.*only your code")
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (lambda: timm.create_model("test_resnet", features_only=True), {}),
        (lambda: timm.create_model("pat_nano", features_only=True, backend="torch"), {}),
        (lambda: nn.Conv2d(3, 5, 1), {"classes": list("abcde"), "preprocessing": SIZE}),
        (lambda: nn.Conv2d(3, 5, 1), {"preprocessing": SIZE}),
        (lambda: nn.LSTM(4, 4), {}),
        (lambda: TakesADict(timm.create_model("test_resnet")), {}),
    ],
)
def test_any_modules_weights_are_saved_and_loaded(tmp_path, make, arguments):
    ga.save(model := make(), tmp_path / "m.st", **arguments)
    loaded = ga.load(tmp_path / "m.st", model=make())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert loaded.classes == tuple(arguments.get("classes", ()))


def test_a_model_file_holds_no_path(hub, data, tmp_path):
    config = small_config(data, model={"name": f"hf/{hub}"}, pretrained=True, backend="auto")
    run = train(config, tmp_path / "run").folder
    header = read_model_file(run)[0]
    assert header["model"]["name"] == "hf/vit"
    assert tmp_path.name not in json.dumps(header)
    assert resume(run).best["val_loss"] == pytest.approx(evaluate(run).loss, rel=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="export needs torch 2.7")
def test_an_onnx_file_holds_no_path(hub, data, tmp_path):
    from graphattn.vision.export import export

    config = small_config(data, model={"name": f"hf/{hub}"}, pretrained=True, backend="auto")
    content = export(train(config, tmp_path / "run").folder).path.read_bytes()
    for path in (tmp_path.name, "site-packages", ga.__path__[0]):
        assert path.encode() not in content


def test_a_batch_of_one_passes_a_batch_norm(tmp_path):
    items = [(picture(n % 2, n, (32, 32)), CLASSES[n % 2]) for n in range(9)]
    outcome = ga.train(
        "timm/test_resnet", items, tmp_path, **QUICK | {"batch_size": 2, "epochs": 1}
    )
    norms = [m for m in outcome.model.modules() if isinstance(m, nn.BatchNorm2d)]
    assert (norms[0].num_batches_tracked, norms[-1].num_batches_tracked) == (4, 3)
