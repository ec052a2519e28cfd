"""The edge lists that `bench` times: one from a file, or a made-up one with skewed degrees."""

import zipfile
import zlib
from pathlib import Path

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from graphattn.errors import InputError
from graphattn.patterns.limits import check_limit

_MOST_NODES = 2**24


def read_edges(path: Path) -> Tensor:
    """`(2, edges)` from an `.npz`: its `edge_index` as it is, or its `edges` in both directions."""
    try:
        with path.expanduser().open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            names = list(arrays)
            name = next((name for name in ("edge_index", "edges") if name in names), None)
            array = None if name is None else np.asarray(arrays[name])
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} as an .npz: {error}") from None
    if array is None:
        raise InputError(
            f"{path} needs an array edge_index (2, edges), or edges (edges, 2) for an undirected "
            f"graph; it has {', '.join(names) or 'none'}"
        )
    directed = name == "edge_index"
    index = array if directed else array.T
    if index.ndim != 2 or len(index) != 2 or not index.size or index.dtype.kind not in "iu":
        shape = "(2, edges)" if directed else "(edges, 2)"
        raise InputError(
            f"{name} in {path} must be integers of shape {shape}, "
            f"got {array.dtype} of shape {array.shape}"
        )
    check_limit("the number of nodes in a benchmark's graph", int(index.max()) + 1, _MOST_NODES)
    edges = torch.from_numpy(index.astype(np.int64))
    return edges if directed else _both_ways(edges)


def power_law(nodes: int, links: int = 10) -> Tensor:
    """Barabási and Albert's graph, in which each new node `links` to so many earlier ones.

    It is renumbered at random, so that its hubs do not lie together.
    """
    check_limit("the number of nodes in a power-law graph", nodes, 2**20)
    if nodes <= links:
        raise InputError(f"a power-law graph needs more than {links} nodes, got {nodes}")
    edges = torch.from_numpy(np.array(nx.barabasi_albert_graph(nodes, links, seed=0).edges))
    return _both_ways(torch.randperm(nodes, generator=torch.Generator().manual_seed(0))[edges.T])


def molecules(count: int) -> Tensor:
    """A batch of made-up molecules: trees of 15 to 35 atoms, each with two more bonds for rings."""
    generator, bonds, first = np.random.default_rng(0), [], 0
    for atoms in generator.integers(15, 36, count):
        molecule = nx.empty_graph(atoms)
        molecule.add_edges_from((i, generator.integers(max(i - 3, 0), i)) for i in range(1, atoms))
        molecule.add_edges_from((i, i + 5) for i in generator.choice(atoms - 5, 2, replace=False))
        bonds.append(first + np.array(molecule.edges))
        first += atoms
    return _both_ways(torch.from_numpy(np.concatenate(bonds).T))


def _both_ways(edges: Tensor) -> Tensor:
    return torch.cat([edges, edges.flip(0)], dim=1)
