import copy

import pytest
import timm
import torch
from samples import small_config, write_npz
from timm.optim import param_groups_layer_decay

import graphattn as ga
import graphattn.timm
from graphattn.errors import InputError
from graphattn.vision.models import PRESETS
from graphattn.vision.training import train

FAMILIES = ["gha_nano", "pat_nano"]


def images():
    return torch.randn(2, 3, 32, 48, generator=torch.Generator().manual_seed(0))


def test_every_preset_is_listed():
    assert set(timm.list_models(module="timm")) == set(PRESETS) == set(graphattn.timm.__all__)
    with torch.device("meta"):
        model = timm.create_model("pat_s")
    assert model.get_classifier().weight.shape == (1000, 768)
    assert timm.data.resolve_model_data_config(model)["input_size"] == (3, 224, 224)
    assert [level["reduction"] for level in model.feature_info] == [4, 8, 16, 32]


@pytest.mark.parametrize("name", FAMILIES)
def test_it_is_our_model(name):
    ours = ga.create_model(name, num_classes=7, drop_path=0.1, pattern="cross").eval()
    model = timm.create_model(name, num_classes=7, drop_path_rate=0.1, pattern="cross").eval()
    model.load_state_dict(ours.state_dict())
    assert model.spec() == ours.spec()
    features = model.forward_features(images())
    assert torch.equal(model.forward_head(features), ours(images()))
    assert torch.equal(copy.deepcopy(model)(images()), ours(images()))
    assert torch.equal(model.forward_intermediates(images(), 1)[0], features)


@pytest.mark.parametrize("name", FAMILIES)
def test_heads_and_pooling(name):
    model = timm.create_model(name, drop_rate=0.5).eval()
    features = model.forward_features(images())
    model.reset_classifier(0)
    assert model(images()).shape == (2, model.head_hidden_size)
    assert (model.train()(images()) == 0).any()
    model.eval().reset_classifier(0, "max")
    assert torch.equal(model(images()), features.amax((1, 2)))
    model.reset_classifier(0, "")
    assert torch.equal(model(images()), features)
    assert timm.create_model(name, num_classes=3, global_pool="avg")(images()).shape == (2, 3)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"out_indices": (0, -2)}])
def test_features_only_matches_its_feature_info_and_uses_every_parameter(name, options):
    backbone = timm.create_model(name, features_only=True, **options)
    levels, info = backbone(images()), backbone.feature_info
    assert len(levels) == (2 if options else 3)
    for level, channels, step in zip(levels, info.channels(), info.reduction(), strict=True):
        assert level.shape == (2, channels, 32 // step, 48 // step)
    sum(level.square().mean() for level in levels).backward()
    assert [key for key, value in backbone.named_parameters() if value.grad is None] == []


@pytest.mark.parametrize("name", FAMILIES)
def test_layer_decay_grows_from_stem_to_head(name):
    model = timm.create_model(name)
    groups = param_groups_layer_decay(model, layer_decay=0.5)
    scale = {id(each): group["lr_scale"] for group in groups for each in group["params"]}
    scales = [scale[id(parameter)] for parameter in model.parameters()]
    assert scales == sorted(scales)
    assert len(set(scales)) > 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pretrained": True}, "no published weights"),
        ({"output_stride": 8}, "output_stride"),
        ({"global_pool": "token"}, "global_pool"),
        ({"features_only": True, "out_indices": (3,)}, "levels 0 to 2"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        timm.create_model("pat_nano", **options)


@pytest.fixture(scope="module", params=FAMILIES)
def run(request, tmp_path_factory):
    """A preset's name, the model that was trained from it, and its file."""
    folder = tmp_path_factory.mktemp("timm")
    data = write_npz(folder / "set.npz")
    config = small_config(data, model=request.param, epochs=1, center_crop=0.9)
    return request.param, train(config, folder / "run").model, str(folder / "run/model.safetensors")


def test_a_run_brings_its_settings_and_preprocessing(run):
    name, ours, file = run
    view = ours.preprocessing
    for how in (
        {"pretrained": True, "pretrained_cfg_overlay": {"file": file}},
        {"checkpoint_path": file, "num_classes": 3, "img_size": (12, 16)},
    ):
        model = timm.create_model(name, **how).eval()
        assert torch.equal(model(images()), ours(images()))
        seen = timm.data.resolve_model_data_config(model)
        assert (seen["mean"], seen["std"], seen["crop_pct"]) == (view.mean, view.std, 0.9)
        assert seen["input_size"] == (3, 12, 16)


def test_a_run_takes_another_size_and_is_a_backbone(run):
    name, ours, file = run
    how = {"pretrained": True, "pretrained_cfg_overlay": {"file": file}, "img_size": (32, 48)}
    larger = timm.create_model(name, **how).eval()
    assert timm.data.resolve_model_data_config(larger)["input_size"] == (3, 32, 48)
    torch.testing.assert_close(larger(images()), ours(images()), atol=1e-4, rtol=0)
    backbone = timm.create_model(name, features_only=True, **how).eval()
    levels = larger.forward_intermediates(images(), 3, intermediates_only=True)
    torch.testing.assert_close(backbone(images()), levels, atol=0, rtol=0)


def test_a_checkpoint_of_other_settings_is_refused_and_bare_weights_load(run, tmp_path):
    name, ours, file = run
    with pytest.raises(InputError, match=r"trained with .*num_classes=3.*pretrained_cfg_overlay"):
        timm.create_model(name, checkpoint_path=file)
    torch.save(ours.state_dict(), bare := tmp_path / "bare.pth")
    model = timm.create_model(name, num_classes=3, img_size=(12, 16), checkpoint_path=bare)
    assert torch.equal(model.eval()(images()), ours(images()))
