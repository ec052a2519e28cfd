"""Against NATTEN itself. `make test-natten` installs it and runs this; `make test` does not."""

import natten as real
import pytest
import torch
from natten_api import oracle

from graphattn import natten


@pytest.fixture(autouse=True)
def _without_compiling():
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield


@pytest.mark.parametrize("seed", range(120))
def test_the_forward_pass_matches(seed):
    ndim, tensors, options = oracle.case(seed)
    values = [name for name in tensors if "value" in name]
    parts = [  # on a CPU, NATTEN needs values as wide as the keys
        tensors | {name: tensors[name][..., start : start + 16] for name in values}
        for start in range(0, tensors["value"].shape[-1], 16)
    ]
    expected = torch.cat([getattr(real, f"na{ndim}d")(**x, **options) for x in parts], dim=-1)
    out = getattr(natten, f"na{ndim}d")(**tensors, **options)
    torch.testing.assert_close(out, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("grid", [(13,), (7, 9), (6, 7, 8)])
def test_a_state_dict_loads_and_means_the_same(grid):
    name = f"NeighborhoodAttention{len(grid)}D"
    theirs, ours = (getattr(package, name)(32, 2, 3, 2, 2) for package in (real, natten))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, *grid, 32)
    torch.testing.assert_close(ours(x), theirs(x), atol=1e-5, rtol=0)
