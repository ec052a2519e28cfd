import json

import pytest
import torch
import torch.nn.functional as F

import graphattn as ga
from graphattn.patterns import cross
from graphattn.vision.models import PRESETS
from graphattn.vision.models.classifier import is_stock
from graphattn.vision.models.size import count_macs, count_parameters

NANOS = ["gha_nano", "pat_nano"]


@pytest.mark.parametrize(
    ("name", "millions", "giga_macs"),
    [
        ("gha_s_7_3", 3.06, 0.71),
        ("GHA-B-7/3", 9.3, 2.48),
        ("gha_s_14_7", 8.5, None),
        pytest.param("gha_b_14_7", 28.3, 6.33, marks=pytest.mark.slow),
        ("pat-s", 50.7, None),
        ("pat_b", 86.6, None),
    ],
)
def test_sizes(name, millions, giga_macs):
    with torch.device("meta"):
        model = ga.create_model(name)
    assert count_parameters(model) / 1e6 == pytest.approx(millions, rel=0.005)
    if giga_macs:
        macs = count_macs(model, (3, *model.settings.img_size))
        assert macs / 1e9 == pytest.approx(giga_macs, rel=0.005)


def assert_learns(model, images):
    F.cross_entropy(model(images), torch.arange(len(images))).backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad.isfinite().all(), name
            assert parameter.grad.any(), name


@pytest.mark.parametrize(
    "name", [n if n in NANOS else pytest.param(n, marks=pytest.mark.slow) for n in PRESETS]
)
def test_every_parameter_gets_a_gradient(name):
    size = (64, 96) if PRESETS[name].img_size[0] > 32 else (16, 24)
    model = ga.create_model(name, img_size=size).eval()
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_learns(model, torch.randn(2, 3, *size))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("gha_nano", {"symmetrize": kind}) for kind in ("none", "upper", "lower")),
        *(("gha_nano", {"readout": kind}) for kind in ("seq", "mean", "max")),
        *((name, {"op": op}) for name in NANOS for op in ("dot", "gat", "gcn", "gin")),
        ("gha_nano", {"weights": "binary", "calibrate": False}),
        ("gha_nano", {"graph": "full", "op": "dot"}),
        ("gha_nano", {"graph": ga.KNN(4), "drop_path": 0.1, "attention_dropout": 0.1}),
        ("gha_nano", {"pattern": cross()}),
        ("gha_nano", {"graph": [["routed", "cross"]], "op": "dot"}),
        ("pat_nano", {"pattern": ["window(4)", cross()], "bias": "relative", "full_bias": "none"}),
        ("pat_nano", {"graph": ga.TopK(4, within="octagon"), "op": "gat"}),
    ],
    ids=str,
)
def test_options_learn_and_are_stored_as_data(name, options):
    model = ga.create_model(name, img_size=20, backend="torch", **options)
    images = torch.randn(4, 3, 20, 20)
    assert_learns(model, images)
    again = ga.create_model(**json.loads(json.dumps(model.spec())), backend="torch")
    again.load_state_dict(model.state_dict())
    assert again.spec() == model.spec()
    assert is_stock(model, again)
    assert torch.equal(again.eval()(images), model.eval()(images))


def test_k_grows_with_depth():
    with torch.device("meta"):
        shares = [block.attention.builder.k for block in ga.create_model("gha_s_14_7").blocks]
    assert shares[:2] == pytest.approx([0.1, 0.1 + 0.8 / 14])
    assert shares[-1] == 0.8


def test_a_list_of_patterns_takes_turns():
    blocks = ga.create_model("gha_nano", pattern=["cross", "disc"]).blocks
    assert [b.attention.builder.within.pattern == cross() for b in blocks] == [True, False] * 2


def test_large_pat_models_default_to_a_relative_bias():
    with torch.device("meta"):
        kinds = [ga.create_model("pat_s", img_size=n).settings.full_bias for n in (224, 256)]
    assert kinds == ["pair", "relative"]


@pytest.mark.parametrize("name", NANOS)
@pytest.mark.parametrize("size", [(1, 1), (7, 30), (45, 33)])
def test_any_input_size_and_a_copy_made_for_it(name, size):
    model, images = ga.create_model(name, in_chans=1).eval(), torch.randn(2, 1, *size)
    torch.testing.assert_close(model.resized(size)(images), model(images))
    assert model(images[:0]).shape == (0, 10)


@pytest.mark.parametrize("name", NANOS)
def test_gradient_checkpointing_changes_nothing(name):
    model, images, gradients = ga.create_model(name, drop_path=0.3), torch.randn(4, 3, 16, 16), []
    for enable in (False, True):
        model.set_grad_checkpointing(enable)
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(model(images).square().sum(), model.parameters()))
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize("name", NANOS)
def test_a_whole_model_compiles_without_a_graph_break(name):
    if not hasattr(torch.library, "custom_op"):
        pytest.skip("needs torch 2.4")
    torch.compiler.reset()
    model, images = ga.create_model(name), torch.randn(2, 3, 32, 32)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(images), model(images))


@pytest.mark.parametrize("name", NANOS)
def test_resetting_the_classifier(name):
    model, images = ga.create_model(name), torch.randn(2, 3, 16, 16)
    model.reset_classifier(3)
    assert model(images).shape == (2, model.spec()["num_classes"]) == (2, 3)
    model.reset_classifier(0)
    assert model(images).shape == (2, model.head_hidden_size)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ga.create_model("gha_tiny"), "unknown model 'gha_tiny'; choose from gha_nano"),
        (lambda: ga.create_model("pat_nano", readout="max"), "unknown pat_nano option 'readout'"),
        (lambda: ga.create_model("gha_nano", readout="min"), "'min'"),
        (lambda: ga.create_model("gha_nano", graph="full", weights="binary"), "graph replaces"),
        (lambda: ga.create_model("pat_nano", pattern="cross", graph="knn"), "not both"),
        (lambda: ga.create_model("pat_nano", pattern="causal"), "2-D pattern, got a 1-D"),
        (lambda: ga.create_model("pat_nano", pattern=["cross"] * 9), "lists 9 layers"),
        (lambda: ga.create_model("pat_nano", op="mine"), "register_operator"),
        (lambda: ga.create_model("pat_nano", graph=torch.nn.Identity()), "register_builder"),
        (lambda: ga.create_model("gha_s_7_3", img_size=224), "12,544 tokens.*gha_s_14_7"),
        (lambda: ga.create_model("gha_nano")(torch.empty(1, 3, 512, 512)), "at most 256×256"),
        (lambda: ga.create_model("pat_nano")(torch.empty(1, 1, 8, 8)), r"got \(1, 1, 8, 8\)"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        make()
