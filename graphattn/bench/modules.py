"""Contests of whole layers and whole models."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from graphattn.bench.contest import OURS, Contest, Contestant, Setup, describe
from graphattn.bench.cores import GRIDS, TOPK_SHARE, TOPK_TOLERANCE
from graphattn.core.graphs.builders import KNN, GraphLike, Routed, TopK
from graphattn.core.layers.attention import GraphAttention
from graphattn.core.layers.linear import PREFER_ONEDNN, quickly
from graphattn.errors import by
from graphattn.patterns import Pattern
from graphattn.patterns.loading import load_pattern
from graphattn.vision.models import PRESETS, create_model
from graphattn.vision.models.settings import GHASettings

_SWINS = {"pat_s": "swin_small_patch4_window7_224", "pat_b": "swin_base_patch4_window7_224"}


class _OrdinaryAttention(nn.Module):
    """A transformer's usual layer, on `(batch, *grid, dim)`."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.proj = heads, nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        qkv = rearrange(
            quickly(self.qkv, x.flatten(1, -2)), "b n (x h d) -> x b h n d", x=3, h=self.heads
        )
        q, k, v = qkv.unbind()
        out = F.scaled_dot_product_attention(q, k, v)
        return torch.reshape(quickly(self.proj, rearrange(out, "b h n d -> b n (h d)")), x.shape)


def _autocast(module: nn.Module, x: Tensor, setup: Setup, **named: object) -> Tensor:
    if setup.dtype == torch.float32:
        out: Tensor = module(x, **named)
    else:
        with torch.autocast(setup.device.type, setup.dtype):
            out = module(x, **named)
    return out


def pattern_layer(name: str, pattern: Pattern, setup: Setup) -> Contest:
    grid = setup.grid_or(GRIDS[pattern.ndim])
    return _layer(name, pattern, "dot", grid, setup, ("dot with no options", pattern, "dot"))


def knn_layer(setup: Setup) -> Contest:
    beside = ("dot on the octagon", "octagon", "dot")
    grid = setup.grid_or(GRIDS[2])
    return _layer(
        "9 nearest neighbours", KNN(9), "dot", grid, setup, beside if len(grid) == 2 else None
    )


def routed_layer(setup: Setup) -> Contest:
    setup = dataclasses.replace(setup, batch=setup.batch or 1, head_dim=setup.head_dim or 64)
    return _layer("a routed graph", Routed(), "dot", setup.grid_or((74, 74)), setup, None)


def topk_layer(setup: Setup) -> Contest:
    if setup.within is not None:
        pattern = load_pattern(setup.within)
        beside = (f"dot on {setup.within}", pattern, "dot")
        graph, grid = TopK(TOPK_SHARE, within=pattern), setup.grid_or(GRIDS[pattern.ndim])
        return _layer(f"Top-k within {setup.within}", graph, "gat", grid, setup, beside)
    grid = setup.grid_or((16, 16))
    setup = dataclasses.replace(setup, batch=setup.batch or 16, head_dim=setup.head_dim or 64)
    graph = TopK(TOPK_SHARE, calibrate=None if setup.op == "dot" else grid)
    usual = None
    if setup.changes_layer:
        usual = "gat with no options", TopK(TOPK_SHARE, calibrate=grid), "gat"
    return _layer("Top-k", graph, "gat", grid, setup, usual)


def _layer(
    name: str,
    graph: GraphLike,
    usual_op: str,
    grid: tuple[int, ...],
    setup: Setup,
    beside: tuple[str, GraphLike, str] | None,
) -> Contest:
    """For scale there is the name, graph and operator `beside`, or else ordinary attention."""
    batch, heads, head_dim = setup.batch or 8, setup.heads or 3, setup.head_dim or 32
    dim, op, bias = heads * head_dim, setup.op or usual_op, "auto" if setup.bias else None
    layer = GraphAttention(
        dim, heads, graph, op, bias=bias, dropout=setup.dropout, backend=setup.backend
    )
    plain = copy.deepcopy(layer)
    plain.backend = "torch"
    x = setup.random(batch, *grid, dim, dtype=torch.float32)
    mask = setup.padding(batch, math.prod(grid))
    mask = None if mask is None else mask.unflatten(1, grid)

    def contestant(label: str, module: nn.Module, same: bool = True) -> Contestant:
        leaves = [x, *(p for p in module.to(setup.device).parameters() if p.requires_grad)]
        named = {"mask": mask} if same else {}
        return Contestant(label, lambda: _autocast(module, x, setup, **named), leaves, same)

    contestants = [contestant(OURS, layer), contestant("the same on plain PyTorch", plain)]
    if beside is None:
        contestants.append(
            contestant("ordinary attention layer", _OrdinaryAttention(dim, heads), False)
        )
    else:
        contestants.append(
            contestant(beside[0], GraphAttention(dim, heads, *beside[1:], bias=bias), False)
        )
    title = describe(f"a whole layer of {op} on {name}", grid, batch, heads, head_dim)
    return Contest(title + setup.extras(), contestants, 4 * TOPK_TOLERANCE)


def whole_model(name: str, setup: Setup) -> Contest:
    settings = PRESETS[name]
    setup.takes(name, "batch", "grid")
    size = setup.grid_or(settings.img_size)
    batch = setup.batch or (8 if max(size) > 64 else 16 if settings.width > 64 else 64)
    ours = create_model(name, img_size=size, backend=setup.backend)
    plain = create_model(name, img_size=size, backend="torch")
    plain.load_state_dict(ours.state_dict())
    images = setup.random(batch, 3, *size, dtype=torch.float32).detach()
    labels = torch.randint(settings.num_classes, (batch,), device=setup.device)

    def contestant(label: str, make: Callable[[], nn.Module], same: bool = True) -> Contestant:
        @functools.cache
        def ready() -> tuple[nn.Module, torch.optim.Optimizer]:
            model = make().to(setup.device)
            leaves.extend(p for p in model.parameters() if p.requires_grad)
            fused = torch.__version__ >= {"cpu": "2.4", "mps": "2.5"}.get(setup.device.type, "0")
            return model, torch.optim.AdamW(leaves, lr=1e-5, fused=fused)

        def step() -> None:
            model, optimizer = ready()
            F.cross_entropy(_autocast(model.train(), images, setup), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

        leaves: list[Tensor] = []
        return Contestant(
            label, lambda: _autocast(ready()[0].eval(), images, setup), leaves, same, step
        )

    def with_ordinary_attention() -> nn.Module:
        model = create_model(name, img_size=size)
        for block in model.get_submodule("blocks").children():
            assert isinstance(settings, GHASettings)
            block.attention = _OrdinaryAttention(settings.width, settings.heads)
        return model

    def swin(our_linear: bool) -> nn.Module:
        import timm

        model: nn.Module = timm.create_model(
            _SWINS[name], img_size=size, drop_path_rate=settings.drop_path
        )
        for module in model.modules():
            if our_linear and type(module) is nn.Linear:
                module.forward = functools.partial(quickly, module.forward)  # type: ignore[method-assign]
        return model

    contestants = [
        contestant(OURS, lambda: ours),
        contestant("the same on plain PyTorch", lambda: plain),
    ]
    if isinstance(settings, GHASettings):
        contestants.append(contestant("with ordinary attention", with_ordinary_attention, False))
    elif name in _SWINS:
        label = f"timm's Swin-{name[-1].upper()}"
        contestants.append(contestant(label, lambda: swin(False), False))
        if PREFER_ONEDNN and setup.device.type == "cpu" and setup.dtype == torch.float32:
            contestants.append(contestant(f"{label} on our Linear", lambda: swin(True), False))
    title = f"{name}, {by(size)} pixels, batch {batch}; the backward column is a whole AdamW step"
    return Contest(title, contestants, 10 * TOPK_TOLERANCE)
