"""With a private name of torch or Numba missing, `auto` goes unfused and a back end says why."""

import subprocess
import sys

import pytest
from cases import skip_unless_available

CODE = """
import torch, graphattn as ga
{removal}
layer, x = ga.GraphAttention(128, 2, "octagon"), torch.randn(1, 20, 20, 128)
for layer.backend in ("auto", "torch"):
    with ga.record_paths() as taken:
        layer(x).sum().backward()
    assert taken[0].backend == "torch"
layer.backend = "numba"
try:
    layer(x)
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("removal", "said"),
    [
        (
            "del torch._C._len_torch_dispatch_stack, torch._C._current_autograd_node",
            "this torch lacks torch._C._len_torch_dispatch_stack",
        ),
        (
            "import numba.core.caching; del numba.core.caching.NullCache",
            "Numba lacks numba.core.caching.NullCache",
        ),
    ],
)
def test_a_missing_name(removal, said):
    skip_unless_available("numba")
    code = CODE.format(removal=removal)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert said in done.stdout, done.stderr
