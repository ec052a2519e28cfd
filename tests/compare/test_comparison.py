from pathlib import Path

import pytest
from samples import write_npz

from graphattn.errors import InputError
from graphattn.vision.compare import load_comparison
from graphattn.vision.compare.plan import make_plan

EVIDENCE = Path(__file__).parents[2] / "benchmarks" / "evidence"
FILE = """seeds = [3, 5]
lr = 0.001
[model]
name = "gha_nano"
pattern = "cross"
[[variant]]
name = "Café"
[[variant]]
Graph = "full"
op = "dot"
against = "Café"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_with_flags(encoding, tmp_path):
    (path := tmp_path / "c.toml").write_text(FILE, encoding, newline="\r\n")
    comparison = load_comparison(path, ["pattern=halo(4, reach=1),readout=max"], {"lr": 0.5})
    assert (comparison.seeds, comparison.shared.lr) == ((3, 5), 0.5)
    assert [variant.name for variant in comparison.variants][:2] == ["Café", "graph=full op=dot"]
    assert [comparison.config(variant).model for variant in comparison.variants] == [
        {"name": "gha_nano", "pattern": "cross"},
        {"name": "gha_nano", "graph": "full", "op": "dot"},
        {"name": "gha_nano", "pattern": "halo(4, reach=1)", "readout": "max"},
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds = [3, 5]", "seeds = [3, 3]", "repeated seed"),
        ("seeds = [3, 5]", f"seeds = {10**18}", "1 to 100 seeds"),
        ("seeds = [3, 5]", "seed = 3", "in place of seed"),
        ("lr =", "lrr =", "unknown setting 'lrr'"),
        ('op = "dot"', "epochs = 3", "may change only the attention"),
        ('against = "Café"', 'against = "Cafe"', "Did you mean 'Café'"),
        ('[[variant]]\nname = "Café"\n[[variant]]', "[variant]", "double brackets"),
    ],
)
def test_mistakes_in_a_file_are_named(old, new, message, tmp_path):
    (path := tmp_path / "c.toml").write_text(FILE.replace(old, new), "utf-8")
    with pytest.raises(InputError, match=message):
        load_comparison(path)


@pytest.mark.parametrize(("name", "count"), [("gha", 4), ("pat", 4)])
def test_the_evidence_configs_build(name, count, tmp_path):
    changes = {"data": write_npz(tmp_path / "set.npz")}
    plan = make_plan(load_comparison(EVIDENCE / f"{name}.toml", changes=changes))
    assert (len(plan.entries), plan.seeds) == (count, (0, 1, 2))
    assert {entry.settings["model"]["name"] for entry in plan.entries} == {f"{name}_nano"}
