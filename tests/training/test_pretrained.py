"""Pretrained backbones: a tiny ViT in a folder, and timm with its download replaced."""

import json
import shutil
import tomllib

import pytest
import torch
from samples import At, ctrl_c, picture, results, small_config, write_folders

import graphattn as ga
from graphattn.errors import InputError
from graphattn.vision import compare
from graphattn.vision.models.huggingface import HuggingFace
from graphattn.vision.training import Stopped, evaluate, load_config, resume, train

timm, transformers = map(pytest.importorskip, ("timm", "transformers"))


def settings(data, hub, **changes):
    return small_config(
        data, **{"model": f"hf/{hub}", "pretrained": True, "backend": "auto"} | changes
    )


def test_a_frozen_run_keeps_the_backbone_and_needs_it_no_more(data, hub, tmp_path, monkeypatch):
    forward, seen = HuggingFace.forward, []
    with monkeypatch.context() as patch:
        patch.setattr(HuggingFace, "forward", lambda m, x: seen.append(len(x)) or forward(m, x))
        outcome = train(settings(data, hub, freeze=True, epochs=5, lr=0.02), tmp_path / "run")
    assert sum(seen) == 1 + 24 + 7  # the rehearsal, and each image once
    source = transformers.ViTForImageClassification.from_pretrained(hub)
    shutil.rmtree(hub)

    model = ga.load(outcome.folder)
    torch.testing.assert_close(model.net.vit.state_dict(), source.vit.state_dict(), atol=0, rtol=0)
    assert (model.preprocessing.size, model.preprocessing.mean) == ((16, 16), (0.1, 0.2, 0.3))
    assert outcome.best["val_top1"] == 100
    assert evaluate(outcome.folder).loss == pytest.approx(outcome.best["val_loss"], rel=1e-4)
    assert resume(outcome.folder).history == outcome.history


def test_features_are_what_the_whole_model_would_see_and_resume(hub, tmp_path, monkeypatch):
    data = write_folders(tmp_path / "images")
    (data / "dark" / "empty.png").touch()
    config = settings(data, hub, freeze=True, ema_decay=0.5)
    once = train(config, tmp_path / "once")
    with pytest.raises(Stopped):
        train(config, tmp_path / "stopped", reporter=At(1, ctrl_c, 1))
    assert results(resume(tmp_path / "stopped").folder) == results(once.folder)
    monkeypatch.setattr(
        "graphattn.vision.training.learning.learner.features_of", lambda *args: None
    )
    assert train(config, tmp_path / "always").history[-1] == pytest.approx(once.history[-1], 1e-4)
    assert once.history[-1]["skipped"] == 1


@pytest.mark.parametrize(
    "graph", [{"model__pattern": "window(2)"}, {"model__graph": [ga.TopK(3), "full"]}]
)
def test_a_converted_vit_is_fine_tuned_and_stored_as_such(data, hub, tmp_path, graph):
    config = settings(
        data, hub, img_size=(12, 20), backend="torch", grad_checkpointing=True, **graph
    )
    outcome = train(config, tmp_path / "a")
    stored = tomllib.loads((outcome.folder / "config.toml").read_text())
    assert (stored["optimizer"], stored["lr"]) == ("adamw", 1e-4)
    assert results(
        train(load_config(tmp_path / "a" / "config.toml"), tmp_path / "b").folder
    ) == results(outcome.folder)
    spec = outcome.model.spec()
    plain = HuggingFace(**{key: spec[key] for key in spec.keys() - {"pattern", "graph"}}).eval()
    plain.load_state_dict(outcome.model.state_dict())
    inputs = outcome.model.read_image(picture(2))
    assert not torch.allclose(plain(inputs), outcome.model(inputs), atol=1e-5)


def test_compare_sets_the_original_against_a_conversion(data, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("graphattn.vision.compare.plot.draw_comparison", lambda *args: None)
    shared = {"model": f"hf/{hub}", "pretrained": True, "freeze": True, "data": data, "epochs": 1}
    comparison = compare.load_comparison(None, ["default", "window(2)"], shared | {"seeds": 1})
    original, converted = compare.compare(comparison, tmp_path / "c", measure=False).rows
    assert original.parameters == converted.parameters
    assert converted.difference == converted.mean - original.mean


def test_timm_brings_its_weights_and_a_frozen_batch_norm_stays(data, tmp_path, monkeypatch):
    create, source = timm.create_model, timm.create_model("test_resnet", num_classes=3)
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, pretrained, **kw: source if pretrained else create(name, **kw),
    )
    changes = {"model": "timm/test_resnet.r160_in1k", "img_size": 16, "augment__flip": True}
    model = train(settings(data, None, freeze=True, **changes), tmp_path).model
    differing = [
        k for k, v in source.state_dict().items() if not v.equal(model.net.state_dict()[k])
    ]
    assert differing == ["fc.weight", "fc.bias"]
    assert model.preprocessing.std == tuple(source.pretrained_cfg["std"])


def test_no_network_gets_one_message(data, tmp_path, monkeypatch):
    create = timm.create_model

    def offline(name, pretrained, **options):
        if pretrained:
            raise ConnectionError("no route\nand a long story")
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(InputError, match=r"^cannot get timm/test_resnet.*network.*no route$"):
        train(settings(data, None, model="timm/test_resnet"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", ["vit", "their_own"])
def test_a_models_own_code_is_not_run(data, hub, tmp_path, kind):
    (hub / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((hub / "config.json").read_text()) | {"model_type": kind}
    config["auto_map"] = dict.fromkeys(
        ["AutoConfig", "AutoModelForImageClassification"], "theirs.X"
    )
    (hub / "config.json").write_text(json.dumps(config))
    if kind == "vit":
        assert "theirs" not in repr(train(settings(data, hub), tmp_path / "run").model.spec())
    else:
        with pytest.raises(InputError, match="no code from a model's own files is run"):
            train(settings(data, hub), tmp_path / "run")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "gha_nano"}, "no published weights"),
        ({"model": "hf//no/such/folder"}, "cannot get hf//no/such/folder; check the name"),
        ({"model": "timm/resnet18.a9_in1k"}, r"no weights .* nearest are resnet18\."),
        ({"pretrained": False, "freeze": True}, "freeze would keep random weights"),
        ({"finetune": "run"}, "keep one"),
        ({"channels": 1}, "channels = 1 contradicts"),
        ({"model__op": "gat"}, "op can only be 'dot'"),
    ],
)
def test_what_cannot_work_leaves_no_folder(data, hub, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train(settings(data, hub, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
