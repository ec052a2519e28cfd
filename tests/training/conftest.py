import pytest
import torch
from samples import small_config, write_npz

from graphattn.vision.training import train


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """24 training and 7 test images: three steps an epoch."""
    return write_npz(tmp_path_factory.mktemp("data") / "set.npz")


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """A finished run. Copy it before changing it."""
    return train(small_config(data), tmp_path_factory.mktemp("runs") / "trained").folder


@pytest.fixture
def hub(tmp_path):
    """A tiny pretrained ViT in a folder."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
    config = transformers.ViTConfig(
        image_size=16, intermediate_size=16, initializer_range=0.3, **sizes
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "hub")
    steps = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4] * 3, "size": 16}
    transformers.ViTImageProcessor(**steps).save_pretrained(tmp_path / "hub")
    return tmp_path / "hub"


@pytest.fixture(autouse=True)
def _no_curves_or_flushes(monkeypatch):
    """They take longer than these trainings do. The command line's tests cover them."""
    monkeypatch.setattr("graphattn.vision.viz.curves.draw_curves", lambda *args: None)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
