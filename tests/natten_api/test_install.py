import importlib
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from natten_api import oracle

from graphattn.natten import legacy
from graphattn.vision.data.sources import SAMPLE_FILE

DINAT = "transformers.models.dinat.modeling_dinat"


@pytest.fixture(autouse=True)
def _no_natten(monkeypatch):
    """Each test starts with neither NATTEN nor DiNAT imported, and what it imports is forgotten."""
    for name in ("natten", "natten.functional", DINAT):
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    yield
    if checks := sys.modules.get("transformers.utils.import_utils"):
        checks.is_natten_available.cache_clear()


@pytest.fixture
def working_transformers():
    """The DiNAT of 5.0 fails on its own input, before it calls NATTEN."""
    pytest.importorskip("transformers", minversion="5.5.4")


@pytest.fixture
def dinat(working_transformers):
    legacy.install()
    return importlib.import_module(DINAT)


def classifier(dinat, **changes):
    sizes = {"embed_dim": 32, "depths": [2, 1], "num_heads": [2, 4], "dilations": [[1, 2], [1]]}
    config = dinat.DinatConfig(**sizes, kernel_size=3, num_labels=10, drop_path_rate=0.0, **changes)
    return dinat.DinatForImageClassification(config)


@pytest.mark.filterwarnings("error")
def test_imports_resolve_after_installing_even_twice():
    legacy.install()
    legacy.install()
    import natten.functional
    from natten import NeighborhoodAttention2D

    assert natten.functional.natten2dav is legacy.natten2dav
    assert NeighborhoodAttention2D is legacy.NeighborhoodAttention2D


def test_it_says_when_a_real_natten_is_imported():
    sys.modules["natten"] = types.SimpleNamespace(__version__="0.21.7")
    with pytest.warns(UserWarning, match=r"NATTEN 0\.21\.7 is already imported"):
        legacy.install()
    assert importlib.import_module("natten") is legacy


def test_dinat_may_be_imported_first_and_trains_on_an_oblong_image(working_transformers):
    importlib.import_module("transformers.utils.import_utils").is_natten_available.cache_clear()
    sys.modules["natten"] = None  # hides a real one
    dinat = importlib.import_module(DINAT)
    legacy.install()
    model = classifier(dinat)
    model(torch.randn(2, 3, 40, 56), labels=torch.tensor([1, 7])).loss.backward()
    assert all(p.grad.abs().sum() > 0 for name, p in model.named_parameters() if "rpb" in name)
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(("grid", "heads"), [((10, 14), 2), ((7, 6), 6), ((6, 6), 6), ((6, 7), 1)])
def test_dinats_attention_is_neighbourhood_attention(dinat, grid, heads):
    layer = dinat.NeighborhoodAttention(dinat.DinatConfig(), 16 * heads, heads, 3, 2)
    torch.nn.init.normal_(layer.rpb)
    x = torch.randn(2, *grid, 16 * heads)
    q, k, v = (each(x).unflatten(-1, (heads, 16)) for each in (layer.query, layer.key, layer.value))
    window = {"kernel_size": (3, 3), "dilation": (2, 2), "is_causal": (False, False)}
    out, scores = oracle.attend(q, k, v, rpb=layer.rpb, **window)
    torch.testing.assert_close(
        layer(x, output_attentions=True), (out.flatten(3), scores.softmax(-1))
    )


def test_dinat_learns_the_fashion_sample(dinat):
    with np.load(SAMPLE_FILE) as sample:
        x, held = (torch.tensor(sample[f"x_{s}"])[:, None] / 128 - 0.5 for s in ("train", "test"))
        y, truth = (torch.tensor(sample[f"y_{s}"]).long() for s in ("train", "test"))
    model = classifier(dinat, num_channels=1)
    optimiser = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=150)
    for rows in torch.randperm(len(x))[: 150 * 32].split(32):
        optimiser.zero_grad()
        F.cross_entropy(model(x[rows]).logits, y[rows]).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        accuracy = (model.eval()(held).logits.argmax(1) == truth).float().mean()
    print(f"{accuracy:.1%} of {len(held):,} test images")
    assert accuracy > 0.5
