"""Two layers of `gcn` and of `gat` on Cora (Sen et al. 2008), in Planetoid's public split.

    python benchmarks/cora.py cora.npz

The file holds `x`, `y`, `edge_index`, and the nodes of `train`, `val` and `test`. It prints the
mean test accuracy of five seeds, each at its best validation epoch.
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F

import graphattn as ga

data = {name: torch.tensor(array) for name, array in np.load(sys.argv[1]).items()}
x, y = F.normalize(data["x"].float(), p=1), data["y"].long()
graph = ga.Graph.from_edge_index(data["edge_index"], len(x)).with_self_loops()
for op, heads, dropout in (("gcn", 1, 0.0), ("gat", 8, 0.6)):
    scores = []
    for seed in range(5):
        torch.manual_seed(seed)
        options = {"project": False, "dropout": dropout}
        first = ga.GraphAttention(x.shape[1], heads, graph, op, out_dim=64, **options)
        last = ga.GraphAttention(64, 1, graph, op, out_dim=7, **options)
        net = torch.nn.Sequential(first, torch.nn.ELU(), torch.nn.Dropout(0.6), last)
        optimizer, history = torch.optim.Adam(net.parameters(), 0.01, weight_decay=5e-4), []
        for _ in range(200):
            optimizer.zero_grad()
            F.cross_entropy(net.train()(x)[data["train"]], y[data["train"]]).backward()
            optimizer.step()
            right = (net.eval()(x).argmax(1) == y).float()
            history.append((right[data["val"]].mean(), right[data["test"]].mean()))
        scores.append(max(history, key=lambda pair: pair[0])[1])
    print(op, f"{sum(scores) / 5:.1%}")
