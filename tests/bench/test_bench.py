"""That the benchmark's peers compute what we do, and that it notices when they do not."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from cases import skip_unless_available

from graphattn.bench import contest, edge_lists, targets
from graphattn.cli import main
from graphattn.patterns.gallery import GALLERY
from graphattn.support import timing as measure

CPU = torch.device("cpu")


def rows_of(target, **sizes):
    setup = contest.Setup(CPU, **{"batch": 2} | sizes)
    rows = contest.run(targets.contest_for(target, setup), setup)
    return [row for row in rows if row.name != "DGL" or "DGL" not in "".join(row.notes)]


@pytest.mark.parametrize(
    ("name", "bias"), [*((name, True) for name in GALLERY), ("octagon", False), ("window", False)]
)
def test_pattern_peers_agree(name, bias):
    grid = {1: (40,), 2: (7, 14), 3: (3, 4, 6)}[GALLERY[name]().ndim]
    rows = rows_of(name, grid=grid, heads=2, head_dim=8, bias=bias)
    assert len(rows) >= 3
    assert [(row.name, row.notes) for row in rows if row.notes or not row.backward] == []


@pytest.mark.parametrize("target", ["topk", "topk-layer", "gha_nano", "pat_nano"])
def test_other_peers_agree(target):
    rows = rows_of(target, grid=(12, 12) if "nano" in target else (3, 5))
    assert [(row.name, row.notes) for row in rows if row.notes or not row.backward] == []


@pytest.mark.parametrize(
    ("target", "options", "path"),
    [
        ("cross", {"op": "gcn", "mask": True}, "tiles/weighted_sum/own"),
        ("cross", {"dropout": 0.3}, "tiles/softmax_sum/dot"),
        ("topk", {"op": "dot", "dropout": 0.3, "mask": True}, "ranked/softmax_sum/dot"),
        ("topk", {"within": "octagon"}, "edges/softmax_sum/additive"),
        ("routed", {}, "tiles/softmax_sum/dot"),
        ("knn", {"op": "gin"}, "chosen/weighted_sum/own"),
        ("max-relative", {}, "lists/max_pool/own"),
        ("power-law", {"mask": True}, "edges/softmax_sum/dot"),
        ("power-law", {"op": "gat"}, "edges/softmax_sum/additive"),
        ("power-law", {"op": "gat", "dropout": 0.3}, "edges/softmax_sum/additive"),
        ("power-law", {"op": "gcn", "mask": True}, "edges/weighted_sum/own"),
        ("power-law", {"op": "gin"}, "edges/weighted_sum/own"),
    ],
)
def test_options_reach_the_call_and_its_peers(target, options, path):
    if "within" in options:
        skip_unless_available("numba")
    rows = rows_of(target, grid=(40,) if target == "power-law" else (3, 5), head_dim=8, **options)
    assert [(row.name, row.notes) for row in rows if row.notes or not row.backward] == []
    assert [taken.split()[0] for taken in rows[0].paths] == [path]


def test_the_table_of_nattens_interface():
    setup = contest.Setup(CPU, batch=1, grid=(13, 14), heads=1, head_dim=8)
    for make in targets.table_for("natten", setup).values():
        rows = contest.run(make(), setup)
        assert [row.notes for row in rows if row.backward] == [[]] * 3


def test_a_wrong_or_broken_peer_gets_no_time():
    x = torch.randn(5, requires_grad=True)
    peers = {
        "ours": lambda: 2 * x,
        "wrong": lambda: 3 * x,
        "wrong gradient": lambda: x + x.detach(),
        "broken": lambda: x[9],
    }
    chosen = contest.Contest("", [contest.Contestant(*peer, [x]) for peer in peers.items()])
    ours, wrong, half, broken = contest.run(chosen, contest.Setup(CPU))
    assert ours.backward
    assert (wrong.forward, wrong.notes) == (None, ["differs from graphattn by 5.0e-01"])
    assert (bool(half.forward), half.backward) == (True, None)
    assert broken.notes[0].startswith("cannot run: index 9")


def test_contestants_take_turns():
    calls = []
    measure.interleaved({name: lambda n=name: calls.append(n) for name in "ab"}, CPU, rounds=2)
    assert "".join(calls) == "ababba"


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code, *capsys.readouterr()


def test_the_bench_command(capsys):
    arguments = ("bench", "cross", "--grid", "4x6", "--seconds", "0", "--device", "cpu")
    code, out, _ = run(capsys, *arguments, "--json")
    first = json.loads(out)["results"][0]
    assert (code, first["name"], set(first["forward"])) == (
        0,
        "graphattn",
        {"median_ms", "spread_ms"},
    )
    table = run(capsys, *arguments, "--grid", "5")[1]
    assert "cross, 5×5, batch 8" in table
    assert "shifted slices" in table
    for wrong, cause in ((["octagn"], "Did you mean 'octagon'"), (["--grid", "4x"], "'4x'")):
        code, _, err = run(capsys, "bench", *wrong)
        assert (code, cause in err) == (2, True)


def test_results_that_differ_fail_the_command(capsys, monkeypatch):
    x = torch.randn(5, requires_grad=True)
    peers = [contest.Contestant("ours", x.sin, [x]), contest.Contestant("wrong", x.cos, [x])]
    monkeypatch.setattr(targets, "contest_for", lambda *_: contest.Contest("", peers))
    code, out, err = run(capsys, "bench", "--seconds", "0", "--json")
    assert (code, [row["differs"] for row in json.loads(out)["results"]]) == (1, [False, True])
    assert "differ from those of wrong" in err


def test_a_table_sets_each_row_against_its_fastest_peer(capsys, monkeypatch):
    x = torch.randn(5, requires_grad=True)
    learning = [contest.Contestant("ours", x.sin, [x]), contest.Contestant("inference", x.sin)]
    building = [contest.Contestant("ours", dict), contest.Contestant("other", list, None, False)]
    table = {
        "Sine": lambda: contest.Contest("of five", learning),
        "a plan": lambda: contest.Contest("of nothing", building),
    }
    monkeypatch.setattr(targets, "table_for", lambda *_: table)
    lines = run(capsys, "bench", "--seconds", "0")[1].splitlines()
    assert [line for line in lines if line.startswith("a plan") and "other *" in line]
    (only,) = json.loads(run(capsys, "bench", "--seconds", "0", "--only", "sin", "--json")[1])
    assert [bool(row["backward"]) for row in only["results"]] == [True, False]
    assert "none of the rows: Sine; a plan" in run(capsys, "bench", "--only", "cos")[2]


def test_edges_from_a_file(tmp_path):
    pairs = np.array([[0, 1], [1, 2], [4, 2]], dtype=np.uint16)
    np.savez(tmp_path / "directed.npz", edge_index=pairs.T)
    np.savez_compressed(tmp_path / "undirected.npz", edges=pairs)
    assert edge_lists.read_edges(tmp_path / "directed.npz").tolist() == [[0, 1, 4], [1, 2, 2]]
    both = [[0, 1, 4, 1, 2, 2], [1, 2, 2, 0, 1, 4]]
    assert edge_lists.read_edges(tmp_path / "undirected.npz").tolist() == both


@pytest.mark.parametrize(
    ("arrays", "options", "cause"),
    [
        (None, [], "cannot read"),
        ({"x": np.ones(3)}, [], "it has x"),
        ({"edge_index": np.ones((3, 2), int)}, [], "shape (2, edges), got int64 of shape (3, 2)"),
        ({"edges": np.ones((3, 2))}, [], "must be integers"),
        ({"edges": np.array([[0, -1]])}, [], "-1"),
        ({"edges": np.array([[0, 2**40]])}, [], "limited to"),
        ({"edges": np.array([[0, 1]])}, ["--op", "gta"], "'gat'"),
        ({"edges": np.array([[0, 1]])}, ["--op", "gcn", "--dropout", "0.1"], "no attention"),
        (
            {"edges": np.array([[0, 1]])},
            ["--within", "cross"],
            "--within does not apply to graph.npz",
        ),
    ],
)
def test_a_bad_edge_list_is_refused(capsys, tmp_path, arrays, options, cause):
    path = tmp_path / "graph.npz"
    path.write_text("0,1") if arrays is None else np.savez(path, **arrays)
    code, _, err = run(capsys, "bench", str(path), *options)
    assert (code, cause in err) == (2, True), err


# Newer versions of typer import pydantic themselves, so a package is withheld from our code alone.
WITH_FEW_PACKAGES = """
import builtins, contextlib, sys
sys.modules["tomli_w"] = sys.modules["webencodings"] = sys.modules["dgl"] = None
HERE = {*sys.stdlib_module_names, "graphattn", "torch", "numpy", "numba", "llvmlite", "triton"}
HERE |= {"einops", "networkx", "typer", "rich"}
usual = builtins.__import__
def withholding(name, globals=None, *rest, **named):
    if (globals or {}).get("__name__", "").startswith("graphattn"):
        if name.partition(".")[0] not in HERE:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return usual(name, globals, *rest, **named)
builtins.__import__ = withholding
from graphattn.cli import main
for command in sys.argv[1:]:
    try:
        main(command.split())
    except SystemExit as stop:
        assert not stop.code, command
"""


@pytest.mark.slow
def test_doctor_and_bench_need_few_packages():
    flags = "--batch 1 --seconds 0 --backend torch --device cpu"
    commands = ["doctor", f"bench cross --grid 3x4 {flags}", f"bench pat_nano --grid 8 {flags}"]
    out = subprocess.check_output([sys.executable, "-c", WITH_FEW_PACKAGES, *commands], text=True)
    assert [line.split()[1] for line in out.splitlines() if line.startswith("torch ")] == ["works"]
    assert out.count("graphattn ran tiles/softmax_sum/dot on torch") == 2
    assert "No module" not in out


def test_a_t4_is_offered_float16(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    code, _, err = run(capsys, "bench", "--device", "cuda", "--dtype", "bfloat16")
    assert (code, "has no bfloat16; use --dtype float16" in err) == (2, True)


@pytest.mark.slow
def test_the_models_command(capsys):
    listed = {row["name"]: row for row in json.loads(run(capsys, "models", "--json")[1])}
    assert round(listed["pat_s"]["parameters"], -5) == 50_700_000
