"""Seeded random patterns and tensors, and the comparison of a back end with `reference`."""

import itertools
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from graphattn.core.backends import paths
from graphattn.core.backends.call import Call, Dot
from graphattn.core.backends.dgl_import import dgl_problem
from graphattn.core.graphs.graph import Graph, form_of
from graphattn.patterns import Kernel, Pattern, Shape
from graphattn.patterns.lattice import period

FUSED = ("numba", "triton")

needs_dgl = pytest.mark.skipif(dgl_problem() is not None, reason=str(dgl_problem()))


def suited(graph, op):
    """`graph` for a sweep over the operators: `dot` takes no calibration."""
    if op == "dot" and hasattr(graph, "calibration"):
        graph.calibration = None
    return graph


def largest_tensor(layer, x):
    """The most elements of any tensor that a forward and backward pass makes."""
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            sizes.extend([out.numel()] if isinstance(out, torch.Tensor) else [])
            return out

    with Watch():
        layer(x).sum().backward()
    return max(sizes)


def call_of(graph, x, score=None):
    """The call of a softmax on `graph`, by `dot` unless given another score."""
    return Call(
        form_of(graph), "softmax_sum", score or Dot(x, x, x.shape[-1] ** -0.5), x, x.shape[1]
    )


def skip_unless_available(backend, device="cpu"):
    x = torch.zeros(1, 1, 2, 16, device=device)
    if reason := paths.refusal(call_of(Graph.full(2), x), backend):
        pytest.skip(f"{backend}: {reason}")


def random_pattern(seed):
    """A pattern and a grid: 1 to 3 axes, lopsided shapes, one or two kernels, any borders."""
    rng = random.Random(seed)
    ndim = rng.choice([1, 2, 2, 2, 3])
    box = [rng.randint(1, (6, 4, 2)[ndim - 1]) for _ in range(ndim)]
    steps = [
        [box[row] if column == row else rng.randrange(box[column]) * (column > row)
         for column in range(ndim)]
        for row in range(ndim)
    ]  # fmt: skip
    # Moving cells of the lattice's box by its steps gives a ragged shape that still tiles.
    cells = []
    for cell in itertools.product(*map(range, box)):
        move = rng.choice(steps) if rng.random() < 0.25 else [0] * ndim
        cells.append([a + b for a, b in zip(cell, move, strict=True)])
    rng.shuffle(cells)
    cut = rng.randrange(len(cells)) if rng.random() < 0.4 else 0
    kernels = []
    for update in filter(None, (cells[:cut], cells[cut:])):
        around = Shape(update).dilate(rng.randint(0, 2 if ndim < 3 else 1))
        sensor = [cell for cell in around if rng.random() < 0.6] or list(around)
        kernels.append(Kernel(Shape(update), Shape(sensor)))
    pattern = Pattern(
        *kernels,
        lattice=steps if rng.random() < 0.5 else None,
        offset=[rng.randint(-3, 3) for _ in range(ndim)] if rng.random() < 0.3 else None,
        border=[rng.choice(["clip", "clip", "slide", "wrap"]) for _ in range(ndim)],
    )
    grid = [rng.randint(1, (30, 9, 4)[ndim - 1]) for _ in range(ndim)]
    for axis, border in enumerate(pattern.border):
        if border == "wrap":
            step = period(pattern.lattice, axis)
            grid[axis] = max(grid[axis] // step, 1) * step
    return pattern, tuple(grid)


def scattered(*shape, layout=0, device="cpu"):
    """A random `(batch, heads, nodes, dim)` leaf, in one of four layouts in memory."""
    b, h, n, d = shape
    x = [
        lambda: torch.randn(b, h, n, d, device=device),
        lambda: torch.randn(b, n, 3, h, d, device=device)[:, :, 1].transpose(1, 2),
        lambda: torch.randn(d, n, h, b, device=device).permute(3, 2, 1, 0),
        lambda: torch.randn(1, h, 2 * n, d + 3, device=device)[:, :, ::2, 1:-2].expand(*shape),
    ][layout % 4]()
    return x.requires_grad_()


def ranked_apart(b, h, n, d, layout=0, device="cpu"):
    """`q` and `k` whose products are exact in float32, so that every back end ranks alike."""
    q, k = (scattered(b, h, n, d, layout=layout % 3, device=device) for _ in range(2))
    with torch.no_grad():
        for x in (q, k):
            x.copy_((x * 32).round() / 32)
    return q, k


def results(compute, leaves, backend, retain_graph=False):
    """The output and the gradient of each leaf, for a fixed random gradient of the output."""
    out = compute(backend)
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    gradients = torch.autograd.grad(out, leaves, d_out, retain_graph, allow_unused=True)
    filled = [
        torch.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients, strict=True)
    ]
    return [out.detach(), *filled]


def assert_agrees(compute, leaves, backend, tolerance=2e-5):
    """`compute(backend)` equals `compute("reference")` in output and all gradients."""
    actual, expected = results(compute, leaves, backend), results(compute, leaves, "reference")
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        scale = max(float(wanted.abs().max()), 1) if wanted.numel() else 1
        torch.testing.assert_close(
            got, wanted, rtol=0, atol=tolerance * scale, msg=lambda m, i=index: f"result {i}: {m}"
        )
    return actual
