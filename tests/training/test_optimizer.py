import tomllib

import pytest
import torch
from samples import small_config
from torch import nn

import graphattn as ga
from graphattn.vision.models.parts import hidden_matrices
from graphattn.vision.training import Config, load_config
from graphattn.vision.training.learning.muon import Muon, orthogonalise
from graphattn.vision.training.learning.optimizer import learning_rate, make_optimizer
from graphattn.vision.training.settings.files import RECIPES


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_singular_values_come_near_one_and_the_vectors_stay(shape):
    matrices = torch.randn(3, *shape) * torch.tensor([1e-4, 1, 1e4]).view(3, 1, 1)
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    inner = u.mT @ orthogonalise(matrices) @ vh.mT
    values = inner.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(inner, values.diag_embed(), atol=1e-3, rtol=0)
    assert 0.65 < values.min() < values.max() < 1.25
    assert not orthogonalise(torch.zeros(1, *shape)).any()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has its own since 2.9")
@pytest.mark.parametrize("rows", [12, 50])
def test_it_steps_as_torchs_does_and_takes_convolutions(rows):
    start = torch.randn(rows, 27)
    flat, kernel = nn.Parameter(start.clone()), nn.Parameter(start.clone().view(rows, 3, 3, 3))
    shared = {"lr": 0.1, "weight_decay": 0.2}
    theirs = torch.optim.Muon([flat], momentum=0.8, adjust_lr_fn="match_rms_adamw", **shared)
    ours = Muon([kernel], torch.optim.AdamW([{"params": []}], betas=(0.8, 0.9), **shared))
    for gradient in torch.randn(4, rows, 27):
        flat.grad, kernel.grad = gradient, gradient.clone().view_as(kernel)
        theirs.step()
        ours.step()
    assert (kernel.flatten(1) - flat).norm() < 0.02 * (flat - start).norm()  # theirs is bfloat16


def test_only_hidden_matrices_are_orthogonalised():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.MultiheadAttention(8, 2),
        nn.Embedding(5, 8),
        nn.Linear(8, 1),
        nn.Linear(8, 4),
    )
    names = [name for name, p in model.named_parameters() if p in hidden_matrices(model, model[-1])]
    assert names == ["0.weight", "2.in_proj_weight", "2.out_proj.weight"]


def test_every_parameter_has_one_optimiser():
    model = ga.create_model("gha_nano")
    groups = make_optimizer(model, model.head, Config()).param_groups
    assert sorted(id(p) for g in groups for p in g["params"]) == sorted(map(id, model.parameters()))
    apart = [*map(model.get_parameter, model.no_weight_decay()), model.head.weight]
    assert set(apart).isdisjoint(groups[-1]["params"])
    assert type(make_optimizer(model.head, model.head, Config())) is torch.optim.AdamW


def test_warm_up_then_a_straight_line():
    config = load_config(None, {"lr": 1.0, "min_lr": 0.2, "warmup": 0.2})
    rates = [learning_rate(config, step, 10) for step in (0, 1, 2, 4, 10)]
    assert rates == pytest.approx([0.5, 1, 1, 0.8, 0.2])


def test_a_run_from_before_a_setting_goes_without_it(trained):
    stored = tomllib.loads((trained / "config.toml").read_text())
    new = ("optimizer", "schedule")
    assert [stored.pop(name) for name in new] == ["muon", "linear"]
    earlier = Config.from_dict(stored)
    assert [getattr(earlier, name) for name in new] == ["adamw", "cosine"]
    assert earlier.with_defaults(pretrained=False) == earlier
    assert Config.from_dict(stored | {"optimizer": "muon"}).optimizer == "muon"
    assert Config.from_dict({"lr": 0.1, "epochs": 3}).optimizer == "muon"


@pytest.mark.parametrize("recipe", [path.stem for path in RECIPES.glob("*.toml")])
def test_the_papers_recipes_do_not_follow_the_defaults(recipe):
    config = load_config(None, {"recipe": recipe})
    assert (config.optimizer, config.schedule, config.betas) == ("adamw", "cosine", (0.9, 0.999))
    assert config.label_smoothing == (0.1 if recipe == "pat" else 0)
    assert {"lr", "min_lr", "warmup", "weight_decay", "clip_grad"} <= config.model_fields_set


def test_defaults_suit_the_kind_of_training_and_yield_to_what_is_given(data):
    muon, adamw = (small_config(data, optimizer=name) for name in ("muon", "adamw"))
    tuning = small_config(data).with_defaults(pretrained=True)
    assert tuning.lr < adamw.with_defaults(False).lr < muon.with_defaults(False).lr
    assert (tuning.optimizer, tuning.batch_size) == ("adamw", 8)
    taught = small_config(data, distill__teacher="run", distill__alpha=1)
    assert taught.with_defaults(False).label_smoothing == 0
