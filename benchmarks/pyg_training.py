"""Training with `graphattn.pyg`: to the same score as PyG, and on ever larger graphs.

python benchmarks/pyg_training.py score tolokers.npz
python benchmarks/pyg_training.py scale GATv2Conv
"""

import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn
from scipy.stats import mannwhitneyu
from torch import nn

import graphattn.pyg
from graphattn.bench.edge_lists import read_edges
from graphattn.support.timing import seconds_of

EPOCHS = 40


def two_layers(library, features):
    torch.manual_seed(0)
    first, second = (library.GATv2Conv(dim, 8, heads=4, residual=True) for dim in (features, 32))
    steps = [(first, "x, edges -> x"), nn.ELU(), (second, "x, edges -> x"), nn.ELU()]
    return torch_geometric.nn.Sequential("x, edges", [*steps, nn.Linear(32, 1), nn.Flatten(0)])


def score(path):
    """The test ROC AUC on the first split of Tolokers (Platonov et al. 2023)."""
    data = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    x, y, edges = data["node_features"], data["node_labels"].float(), read_edges(Path(path))
    x, train, test = (x - x.mean(0)) / x.std(0), data["train_masks"][0], data["test_masks"][0]
    for library in (graphattn.pyg, torch_geometric.nn):
        model = two_layers(library, x.shape[1])
        optimizer, start = torch.optim.Adam(model.parameters(), 0.02), time.perf_counter()
        for _ in range(EPOCHS):
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(x, edges)[train], y[train]).backward()
            optimizer.step()
        seconds = time.perf_counter() - start
        with torch.no_grad():
            logits = model(x, edges)
        yes, no = (logits[test & (y == label)].numpy() for label in (1, 0))
        auc = mannwhitneyu(yes, no).statistic / (len(yes) * len(no))
        print(f"{library.__name__}: ROC AUC {auc:.4f} after {EPOCHS} epochs in {seconds:.1f} s")


def scale(name):
    """One layer of 4 heads of 16, with backward, on random graphs with ten edges a node."""
    layer = getattr(graphattn.pyg, name)(64, 16, heads=4)
    for nodes, rounds in ((20_000, 9), (200_000, 3), (2_000_000, 1)):
        x, edges = torch.randn(nodes, 64, requires_grad=True), torch.randint(nodes, (2, 10 * nodes))

        def step(x=x, edges=edges):
            layer(x, edges).square().sum().backward()

        seconds = np.median([seconds_of(step) for _ in range(rounds)])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # on Linux
        print(f"{name}, {nodes:,} nodes: {1e8 * seconds / nodes:.0f} ns an edge, {peak:.1f} GB")


if __name__ == "__main__":
    {"score": score, "scale": scale}[sys.argv[1]](sys.argv[2])
