"""The contests: a pattern, the Top-k core, a whole Top-k layer, or a whole model."""

import copy
import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from graphattn.backends.call import NEGATIVE_SLOPE
from graphattn.bench import pattern_peers
from graphattn.bench.contest import Contest, Contestant, Setup
from graphattn.errors import InputError, by
from graphattn.forms.picking import picks
from graphattn.forms.ranked import MIN_WEIGHT
from graphattn.graphs.builders import TopK
from graphattn.graphs.given import pattern_form
from graphattn.graphs.graph import Graph
from graphattn.layers.attention import GraphAttention
from graphattn.layers.linear import PREFER_ONEDNN, quickly
from graphattn.models import PRESETS, create_model, preset_name
from graphattn.models.settings import GHASettings
from graphattn.operators.primitives import attention, softmax_sum
from graphattn.patterns import Pattern
from graphattn.patterns.limits import check_limit
from graphattn.patterns.loading import load_pattern

OURS = "graphattn"

_GRIDS = {1: (3136,), 2: (56, 56), 3: (4, 28, 28)}
_TOPK_SHARE = 0.45
_TOPK_TOLERANCE = 5e-3  # the order of summation alone flips a near-tie in a few rows
_SWINS = {"pat_s": "swin_small_patch4_window7_224", "pat_b": "swin_base_patch4_window7_224"}
_MOST_NUMBERS = 2**30


def contest_for(target: str, setup: Setup) -> Contest:
    torch.manual_seed(0)
    if target in ("topk", "topk-layer"):
        return _topk_core(setup) if target == "topk" else _topk_layer(setup)
    try:
        name = preset_name(target)
    except InputError:
        try:
            pattern = load_pattern(target)
        except InputError as error:
            raise InputError(
                f"{error}\nOther targets are topk, topk-layer and the models {', '.join(PRESETS)}."
            ) from None
        return _pattern(target, pattern, setup)
    return _model(name, setup)


def _random(setup: Setup, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    check_limit("the number of values in a benchmark's tensor", math.prod(shape), _MOST_NUMBERS)
    return torch.randn(shape, device=setup.device, dtype=dtype or setup.dtype, requires_grad=True)


def _title(what: str, grid: tuple[int, ...], batch: int, heads: int, head_dim: int) -> str:
    return f"{what}, {by(grid)}, batch {batch}, {heads} heads of {head_dim}"


def _pattern(name: str, pattern: Pattern, setup: Setup) -> Contest:
    graph = pattern_form(pattern, setup.grid_or(_GRIDS[pattern.ndim]), None, 0)
    batch, heads, head_dim = setup.batch or 8, setup.heads or 3, setup.head_dim or 32
    q, k, v = (_random(setup, batch, heads, graph.updates, head_dim) for _ in range(3))
    biases = [
        _random(setup, heads, shape.updates, shape.sensors, dtype=torch.float32)
        for shape in graph.kernel_shapes()
        if setup.bias
    ]
    leaves = (q, k, v, *biases)

    def ours(label: str, backend: str) -> Contestant:
        return Contestant(
            label, lambda: attention(q, k, v, Graph(graph), biases or None, backend), leaves
        )

    def peer(attend: pattern_peers.Attend) -> Tensor:
        return attend(q, k, v, torch.cat([b.flatten(1) for b in biases], 1) if biases else None)

    peers = [
        Contestant(label, functools.partial(peer, attend), leaves, compiled="compiled" in label)
        for label, attend in pattern_peers.peers(pattern, graph, setup.device).items()
    ]
    title = _title(name, graph.grid, batch, heads, head_dim) + (", with bias" if biases else "")
    return Contest(title, [ours(OURS, setup.backend), *peers, ours("DGL", "dgl")])


def _dense_gha(
    q: Tensor, k: Tensor, v: Tensor, s: Tensor, t: Tensor, shift: Tensor, gain: Tensor
) -> Tensor:
    """GHA's core on dense matrices, in as few passes as plain PyTorch allows."""
    nodes = q.shape[2]
    logits = ((q * q.shape[-1] ** -0.5) @ k.transpose(-2, -1)).float()
    chosen = logits.detach().topk(picks(_TOPK_SHARE, nodes), sorted=False).indices
    picked = torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, chosen, True)
    picked.diagonal(dim1=-2, dim2=-1).fill_(True)
    own = logits.softmax(-1) * picked
    weights = torch.addcmul(shift * gain, torch.maximum(own, own.transpose(-2, -1)), gain * nodes)
    scores = F.leaky_relu(s[..., None] + t[..., None, :], NEGATIVE_SLOPE)
    scores = scores + weights.clamp(min=MIN_WEIGHT).log()
    alpha = torch.where(picked | picked.transpose(-2, -1), scores, -math.inf).softmax(-1)
    return alpha.to(v.dtype) @ v


def _topk_core(setup: Setup) -> Contest:
    grid = setup.grid_or((16, 16))
    batch, heads, head_dim = setup.batch or 16, setup.heads or 3, setup.head_dim or 64
    builder = TopK(_TOPK_SHARE, calibrate=grid).to(setup.device)
    q, k, v = (_random(setup, batch, heads, math.prod(grid), head_dim) for _ in range(3))
    s, t = (_random(setup, *v.shape[:3], dtype=torch.float32) for _ in range(2))
    leaves = (q, k, v, s, t, *builder.parameters())

    def ours(backend: str) -> Tensor:
        return softmax_sum(builder(q, k, grid), v, additive=(s, t), backend=backend)

    def ordinary() -> Tensor:
        return F.scaled_dot_product_attention(q, k, v)

    contestants = [
        Contestant(OURS, lambda: ours(setup.backend), leaves),
        Contestant("dense PyTorch", lambda: _dense_gha(*leaves), leaves),
        Contestant("DGL", lambda: ours("dgl"), leaves),
        Contestant("ordinary SDPA", ordinary, (q, k, v), same_result=False),
    ]
    what = f"Top-k + GAT core, k = {picks(_TOPK_SHARE, math.prod(grid))}"
    return Contest(_title(what, grid, batch, heads, head_dim), contestants, _TOPK_TOLERANCE)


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


def _autocast(module: nn.Module, x: Tensor, setup: Setup) -> Tensor:
    if setup.dtype == torch.float32:
        out: Tensor = module(x)
    else:
        with torch.autocast(setup.device.type, setup.dtype):
            out = module(x)
    return out


def _topk_layer(setup: Setup) -> Contest:
    grid = setup.grid_or((16, 16))
    batch, heads, head_dim = setup.batch or 16, setup.heads or 3, setup.head_dim or 64
    dim, builder = heads * head_dim, TopK(_TOPK_SHARE, calibrate=grid)
    layer = GraphAttention(dim, heads, builder, "gat", backend=setup.backend)
    plain = copy.deepcopy(layer)
    plain.backend = "torch"
    x = _random(setup, batch, *grid, dim, dtype=torch.float32)

    def contestant(name: str, module: nn.Module, same: bool = True) -> Contestant:
        module.to(setup.device)
        return Contestant(
            name, lambda: _autocast(module, x, setup), (x, *module.parameters()), same
        )

    contestants = [
        contestant(OURS, layer),
        contestant("the same on plain PyTorch", plain),
        contestant("ordinary attention layer", _OrdinaryAttention(dim, heads), same=False),
    ]
    title = _title("a whole GHA layer", grid, batch, heads, head_dim)
    return Contest(title, contestants, 4 * _TOPK_TOLERANCE)


def _model(name: str, setup: Setup) -> Contest:
    settings = PRESETS[name]
    if setup.heads or setup.head_dim or not setup.bias:
        raise InputError(f"{name} has its own heads, head size and bias; leave those options out")
    size = setup.grid_or(settings.img_size)
    batch = setup.batch or (8 if max(size) > 64 else 16 if settings.width > 64 else 64)
    ours = create_model(name, img_size=size, backend=setup.backend)
    plain = create_model(name, img_size=size, backend="torch")
    plain.load_state_dict(ours.state_dict())
    images = _random(setup, batch, 3, *size, dtype=torch.float32).detach()
    labels = torch.randint(settings.num_classes, (batch,), device=setup.device)

    def contestant(label: str, make: Callable[[], nn.Module], same: bool = True) -> Contestant:
        @functools.cache
        def ready() -> tuple[nn.Module, torch.optim.Optimizer]:
            model = make().to(setup.device)
            leaves.extend(p for p in model.parameters() if p.requires_grad)
            fused = setup.device.type == "cuda" or hasattr(torch.library, "custom_op")  # torch 2.4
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
    return Contest(title, contestants, 10 * _TOPK_TOLERANCE)
