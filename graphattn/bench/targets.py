"""From the name of a target to its contests."""

import importlib
from pathlib import Path

import torch

from graphattn.bench import cores, edge_lists, max_relative, modules
from graphattn.bench.contest import Contest, Setup, Table
from graphattn.errors import InputError, by
from graphattn.patterns.loading import load_pattern
from graphattn.vision.models import PRESETS, preset_name

# Targets that hold several contests, with the module of this package whose
# `table(target, setup)` lists them. It is imported on use, as its peers may not be installed.
TABLES = {"masks": "masks", "pyg": "pyg", "natten": "natten", "hf/": "text"}

_OF_A_LAYER = ("batch", "grid", "heads", "head_dim", "bias", "op", "dropout", "mask")
_OF_EDGES = ("batch", "heads", "head_dim", "op", "dropout", "mask")


def table_for(target: str, setup: Setup) -> Table:
    """The contests of any target, by name."""
    module = TABLES.get("hf/" if target.startswith("hf/") else target)
    if module is None:
        return {target: lambda: contest_for(target, setup)}
    torch.manual_seed(0)
    table: Table = importlib.import_module(f"graphattn.bench.{module}").table(target, setup)
    return table


def contest_for(target: str, setup: Setup) -> Contest:
    """The contest of a target that has only one."""
    torch.manual_seed(0)
    if target in ("topk", "topk-layer"):
        setup.takes(target, *_OF_A_LAYER, "within")
        alone = target == "topk" and not setup.changes_layer and setup.within is None
        return cores.topk_core(setup) if alone else modules.topk_layer(setup)
    if target == "max-relative":
        return max_relative.contest(setup)
    if target == "power-law":
        setup.takes(target, *_OF_EDGES, "grid")
        nodes = setup.grid_or((20_000,))
        if len(nodes) > 1:
            raise InputError(f"for power-law, --grid is the number of nodes, got {by(nodes)}")
        return cores.edge_core("a power-law graph", edge_lists.power_law(nodes[0]), setup)
    if (path := Path(target)).suffix.lower() == ".npz":
        setup.takes(path.name, *_OF_EDGES)
        return cores.edge_core(path.name, edge_lists.read_edges(path), setup)
    setup.takes(target, *_OF_A_LAYER)
    if target == "knn":
        return modules.knn_layer(setup)
    if target == "routed":
        return modules.routed_layer(setup)
    try:
        name = preset_name(target)
    except InputError:
        return _of_pattern(target, setup)
    return modules.whole_model(name, setup)


def _of_pattern(target: str, setup: Setup) -> Contest:
    try:
        pattern = load_pattern(target)
    except InputError as error:
        raise InputError(
            f"{error}\nOther targets are masks, pyg, natten, topk, topk-layer, knn, routed, "
            f"max-relative, power-law, an .npz of edges and the models {', '.join(PRESETS)}."
        ) from None
    make = modules.pattern_layer if setup.changes_layer else cores.pattern_core
    return make(target, pattern, setup)
