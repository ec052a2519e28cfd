"""The Triton kernels compile to GPU code, which the interpreter alone would never show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import graphattn as ga
from graphattn.backends import dispatch, fused, triton
from graphattn.forms.ranked import MAX_NODES
from graphattn.models.presets import PRESETS
from graphattn.patterns import octagon

pytest.importorskip("triton", minversion="3.6")
pytestmark = pytest.mark.skipif(bool(fused.torch_problem()), reason=str(fused.torch_problem()))

SHARED_MEMORY = 99 * 1024  # the least that a block gets on any GPU from sm_80 on
OCTAGON = {"pattern": octagon()._json, "grid": [56, 56], "heads": 3, "dim": 32}


def compile_and_check(requests):
    """The names of the kernels that these `(capability, call)` pairs launch."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [str(Path(ga.__file__).parent.parent), os.environ.get("PYTHONPATH")]
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("triton_aot.py")],
        input=json.dumps(requests),
        env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    names = set()
    for (capability, _), launches in zip(requests, json.loads(done.stdout), strict=True):
        for launch in launches:
            assert launch["target"] == str(capability)
            assert launch["cubin"] > 0
            assert launch["shared"] <= SHARED_MEMORY, launch
            assert launch["tensor_cores"] or launch["kernel"] == "select", launch  # it only ranks
            assert launch["grid"][0] < 2**31
            assert all(size < 2**16 for size in launch["grid"][1:])
            names.add(launch["kernel"])
    return names


@pytest.fixture
def calls_of_the_presets(monkeypatch):
    calls = []

    def record(call, backend):
        graph, (_, heads, nodes, dim) = call.form, call.v.shape
        assert fused.refusal(call.v) is None
        assert call.key in triton.paths()
        assert triton.paths()[call.key].refusal(call) is None
        if graph.kind == "ranked":
            sizes = {"nodes": nodes}
        else:
            sizes = {"pattern": graph.pattern, "grid": graph.grid}
        if (found := {"heads": heads, "dim": dim, **sizes}) not in calls:
            calls.append(found)
        return call.v

    monkeypatch.setattr(dispatch, "run", record)
    for name, settings in PRESETS.items():
        with torch.device("meta"):
            model = ga.create_model(name)
        model(torch.empty(1, 3, *settings.img_size, device="meta"))
    return calls


@pytest.mark.parametrize("capability", [80, 90])
def test_at_the_sizes_of_every_preset(calls_of_the_presets, capability):
    requests = [(capability, {"dtype": "bfloat16", **call}) for call in calls_of_the_presets]
    kernels = {"forward", "backward", "score", "select", "edges_backward", "scores_backward"}
    assert compile_and_check(requests) == kernels


def test_the_other_dtypes_and_branches():
    # Triton turns an argument of 1 into a constant, which is a different program.
    ones = {"batch": 1, "heads": 1, "dim": 1}
    plain = {"symmetrize": "none", "calibrated": False}
    requests = [
        (80, OCTAGON | {"dtype": "float32"}),
        (90, OCTAGON | {"dtype": "float16", "dim": 200, "mask": True, "leaders": 1}),
        (90, ones | {"dtype": "float32", "pattern": "", "grid": [1], "bias": False}),
        (80, ones | plain | {"dtype": "float32", "nodes": 1}),
        (90, {"dtype": "float16", "batch": 1, "heads": 2, "dim": 130, "nodes": MAX_NODES}
         | {"symmetrize": "upper", "binary": True}),
    ]  # fmt: skip
    assert len(compile_and_check(requests)) == 6
