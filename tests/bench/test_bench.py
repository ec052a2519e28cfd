"""That the benchmark's peers compute what we do, and that it notices when they do not."""

import json

import pytest
import torch

from graphattn.bench import contest, measure, targets
from graphattn.cli import main
from graphattn.patterns.gallery import GALLERY

CPU = torch.device("cpu")


def rows_of(target, **sizes):
    setup = contest.Setup(CPU, **{"batch": 2} | sizes)
    rows = contest.run(targets.contest_for(target, setup), setup, rounds=2, seconds=0)
    return [row for row in rows if row.name != "DGL" or "DGL" not in "".join(row.notes)]


@pytest.mark.parametrize("name", GALLERY)
@pytest.mark.parametrize("bias", [True, False])
def test_pattern_peers_agree(name, bias):
    grid = {1: (40,), 2: (7, 14), 3: (3, 4, 6)}[GALLERY[name]().ndim]
    rows = rows_of(name, grid=grid, heads=2, head_dim=8, bias=bias)
    assert len(rows) >= 3
    assert [(row.name, row.notes) for row in rows if row.notes or not row.backward] == []


@pytest.mark.parametrize("target", ["topk", "topk-layer", "gha_nano", "pat_nano"])
def test_other_peers_agree(target):
    rows = rows_of(target, grid=(12, 12) if "nano" in target else (3, 5))
    assert [(row.name, row.notes) for row in rows if row.notes or not row.backward] == []


def test_a_wrong_or_broken_peer_gets_no_time():
    x = torch.randn(5, requires_grad=True)
    peers = {
        "ours": lambda: 2 * x,
        "wrong": lambda: 3 * x,
        "wrong gradient": lambda: x + x.detach(),
        "broken": lambda: x[9],
    }
    chosen = contest.Contest("", [contest.Contestant(*peer, [x]) for peer in peers.items()])
    ours, wrong, half, broken = contest.run(chosen, contest.Setup(CPU), rounds=2, seconds=0)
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


def test_the_models_and_doctor_commands(capsys):
    listed = {row["name"]: row for row in json.loads(run(capsys, "models", "--json")[1])}
    assert round(listed["pat_s"]["parameters"], -5) == 50_700_000
    code, out, _ = run(capsys, "doctor")
    assert code == 0
    assert [line.split()[1] for line in out.splitlines() if line.startswith("torch ")] == ["works"]
