"""Neighbourhood attention by brute force, and seeded cases for it.

This folder is not called `natten` because `tests/` is on the path.
"""

import itertools
import math
import random

import torch


def heard(cell, length, size, stride, dilation, causal):
    """The cells that `cell` hears on one axis, in order."""
    line = range(cell % dilation, length, dilation)
    own = line.index(cell)
    first = own - own % stride
    if causal:
        leader = min(first + stride, len(line)) - 1
        return line[max(leader - size + 1, 0) : own + 1]
    start = min(max(first + stride // 2 - size // 2, 0), len(line) - size)
    return line[start : start + size]


def windows(grid, kernel_size, stride, dilation, is_causal):
    """`(nodes, cells)` twice: the node in each place of a window or −1, and its place in an rpb."""
    nodes, offsets = [], []
    for cell in itertools.product(*map(range, grid)):
        axes = list(map(heard, cell, grid, kernel_size, stride, dilation, is_causal))
        for place in itertools.product(*map(range, kernel_size)):
            node = offset = 0
            for axis, step in enumerate(place):
                if step >= len(axes[axis]):
                    node, offset = -1, 0
                    break
                other, size = axes[axis][step], kernel_size[axis]
                node = node * grid[axis] + other
                offset = offset * (2 * size - 1) + (other - cell[axis]) // dilation[axis] + size - 1
            nodes.append(node)
            offsets.append(offset)
    return (torch.tensor(x).view(math.prod(grid), -1) for x in (nodes, offsets))


def attend(query, key, value, *, scale=None, rpb=None, additional_keys=None,
           additional_values=None, **window):  # fmt: skip
    """The output, heads last, and the scores as `(batch, heads, *grid, neighbours)`."""
    grid, heads = query.shape[1:-2], query.shape[-2]
    nodes, offsets = windows(grid, **{"stride": (1,) * len(grid)} | window)

    def neighbours(x, extra):
        x = x.flatten(1, -3)[:, nodes]
        if extra is not None:
            x = torch.cat([x, extra[:, None].expand(-1, len(nodes), -1, -1, -1)], dim=2)
        return x.repeat_interleave(heads // x.shape[-2], dim=-2)

    k, v = neighbours(key, additional_keys), neighbours(value, additional_values)
    scores = torch.einsum("bnhd,bnchd->bhnc", query.flatten(1, -3), k)
    scores = scores * (scale or query.shape[-1] ** -0.5)
    bias = torch.zeros(()) if rpb is None else rpb.flatten(1)[:, offsets]
    bias = torch.where(nodes < 0, -math.inf, bias)
    scores = scores + torch.nn.functional.pad(bias, (0, k.shape[2] - nodes.shape[1]))
    out = torch.einsum("bhnc,bnchd->bnhd", scores.softmax(-1), v)
    return out.unflatten(1, grid), scores.unflatten(2, grid)


def case(seed, legacy=False):
    """The number of axes, the tensors and the other arguments of a call."""
    pick, ndim = random.Random(seed), seed % 3 + 1
    torch.manual_seed(seed)

    def axes(choose):
        return tuple(choose(axis) for axis in range(ndim))

    sizes = axes(lambda _: pick.randint(2, (9, 5, 3)[ndim - 1]))
    dilation = axes(lambda _: pick.choice((1, 1, 2, 3 if ndim < 3 else 1)))
    grid = axes(lambda a: sizes[a] * dilation[a] + pick.randint(0, (12, 5, 2)[ndim - 1]))
    options = {
        "kernel_size": sizes,
        "dilation": dilation,
        "is_causal": axes(lambda _: pick.random() < 0.3),
        "scale": pick.choice((None, 0.2)),
    }
    batch, (heads, key_heads) = pick.randint(1, 2), pick.choice(((1, 1), (3, 3), (4, 2), (2, 1)))
    if legacy:
        key_heads = heads
    else:
        options["stride"] = axes(lambda a: pick.choice((1, pick.randint(2, sizes[a]))))
    value_dim = pick.choice((16, 16, 32))
    shapes = {
        "query": (batch, *grid, heads, 16),
        "key": (batch, *grid, key_heads, 16),
        "value": (batch, *grid, key_heads, value_dim),
    }
    if extra := pick.choice((0, 0, 1, 5)):
        shapes["additional_keys"] = (batch, extra, key_heads, 16)
        shapes["additional_values"] = (batch, extra, key_heads, value_dim)
    if legacy and pick.random() < 0.75:
        shapes["rpb"] = (heads, *(2 * size - 1 for size in sizes))
    return ndim, {name: torch.randn(shape) for name, shape in shapes.items()}, options


def assert_agrees(function, tensors, options):
    """`function` gives the oracle's output and gradients."""
    ours = {name: x.clone().requires_grad_() for name, x in tensors.items()}
    exact = {name: x.double().requires_grad_() for name, x in tensors.items()}
    out, expected = function(**ours, **options), attend(**exact, **options)[0]
    torch.testing.assert_close(out, expected.float(), atol=1e-5, rtol=0)
    d_out = torch.randn_like(out)
    out.backward(d_out)
    expected.backward(d_out.double())
    for name in tensors:
        torch.testing.assert_close(ours[name].grad, exact[name].grad.float(), atol=3e-5, rtol=1e-5)
