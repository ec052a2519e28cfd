import pytest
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


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    """Drawing takes longer than these trainings do. The command line's tests cover it."""
    monkeypatch.setattr("graphattn.vision.viz.curves.draw_curves", lambda *args: None)
