import numpy as np
import pytest
import torch

from graphattn.bench import contest, targets

pytest.importorskip("torch_geometric")


def test_each_row_of_the_table_agrees_with_pyg(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda layer, dynamic: layer)
    np.savez(tmp_path / "small.npz", edges=np.array([[0, 1], [1, 2], [4, 1]]))
    setup = contest.Setup(torch.device("cpu"), heads=2, head_dim=2, edges=(tmp_path / "small.npz",))
    table = targets.table_for("pyg", setup)
    assert len(table) == 11
    for name, make in table.items():
        rows = contest.run(make(), setup)
        assert [row.notes for row in rows] == [[]] * (4 if name == "small, GCNConv" else 3)
