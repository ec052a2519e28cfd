"""From the name of a target to its contest."""

from pathlib import Path

import torch

from graphattn.bench import cores, edge_lists, modules
from graphattn.bench.contest import Contest, Setup
from graphattn.errors import InputError, by
from graphattn.patterns.loading import load_pattern
from graphattn.vision.models import PRESETS, preset_name


def contest_for(target: str, setup: Setup) -> Contest:
    torch.manual_seed(0)
    if target in ("topk", "topk-layer"):
        alone = target == "topk" and not setup.changes_layer and setup.within is None
        return cores.topk_core(setup) if alone else modules.topk_layer(setup)
    if setup.within is not None:
        raise InputError(f"--within goes with topk or topk-layer, got the target {target!r}")
    if target == "knn":
        return modules.knn_layer(setup)
    if target == "routed":
        return modules.routed_layer(setup)
    if target == "power-law":
        nodes = setup.grid_or((20_000,))
        if len(nodes) > 1:
            raise InputError(f"for power-law, --grid is the number of nodes, got {by(nodes)}")
        return cores.edge_core("a power-law graph", edge_lists.power_law(nodes[0]), setup)
    if (path := Path(target)).suffix.lower() == ".npz":
        if setup.grid:
            raise InputError(f"{path.name} has its own nodes; leave --grid out")
        return cores.edge_core(path.name, edge_lists.read_edges(path), setup)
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
            f"{error}\nOther targets are topk, topk-layer, knn, routed, power-law, an .npz of "
            f"edges and the models {', '.join(PRESETS)}."
        ) from None
    make = modules.pattern_layer if setup.changes_layer else cores.pattern_core
    return make(target, pattern, setup)
