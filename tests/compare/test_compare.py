import csv
import json
import multiprocessing
import os
import shutil
import signal
import statistics
import subprocess
import sys
from multiprocessing.process import BaseProcess

import pytest
from PIL import Image
from samples import results, write_npz

from graphattn.cli import main
from graphattn.errors import InputError
from graphattn.vision.compare import compare, load_comparison, resume, trials
from graphattn.vision.training import Reporter, Stopped, load_config, train

VARIANTS = ["default", "full"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    data = write_npz(tmp_path_factory.mktemp("data") / "set.npz", test=30)
    sizes = {"model.depth": 1, "model.width": 16, "epochs": 2, "batch_size": 8, "threads": 1}
    return sizes | {"data": str(data), "backend": "torch", "device": "cpu", "seeds": 2}


@pytest.fixture(scope="module", autouse=True)
def _brief():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        patch.setattr("graphattn.vision.viz.curves.draw_curves", lambda *args: None)
        patch.setattr("graphattn.vision.compare.costs.SECONDS_A_VARIANT", 0)
        yield


@pytest.fixture(scope="module")
def done(shared, tmp_path_factory):
    return compare(load_comparison(None, VARIANTS, shared), tmp_path_factory.mktemp("done"))


@pytest.fixture
def folder(done, tmp_path):
    return shutil.copytree(done.folder, tmp_path / "copy")


def runs(folder):
    return {run.relative_to(folder): results(run) for run in folder.glob("*/seed-*")}


class Notes(Reporter):
    def __init__(self, stop_at_step=None):
        self.trained, self.steps, self.stop_at_step = [], 0, stop_at_step

    def note(self, text):
        self.trained += [text.removeprefix("Training ")] * text.startswith("Training ")

    def step(self, *progress):
        self.steps += 1
        if self.steps == self.stop_at_step:
            signal.raise_signal(signal.SIGINT)


def test_each_run_is_an_ordinary_training_and_the_figures_are_its_last_epochs(
    done, shared, tmp_path
):
    settings = {key: shared[key] for key in shared if key != "seeds"}
    settings |= {"seed": 1, "model.graph": "full", "model.op": "dot"}
    alone = train(load_config(None, settings), tmp_path / "alone")
    assert results(alone.folder) == results(next(done.folder.glob("full-*/seed-1")))

    default, full = done.rows
    assert full.top1[1] == alone.history[-1]["val_top1"]
    assert full.difference == statistics.fmean(full.top1) - statistics.fmean(default.top1)
    assert default.parameters > full.parameters > 0
    assert default.macs > full.macs > 0
    assert default.cost is not None
    with (done.folder / "results.csv").open() as file:
        line = list(csv.DictReader(file))[1]
    assert float(line["top1_mean"]) == pytest.approx(full.mean, abs=1e-4)
    assert int(line["peak_memory_bytes"]) == full.cost.memory
    assert Image.open(done.folder / "results.png").width > 500


def test_a_better_earlier_epoch_does_not_count(done, folder):
    metrics = next(folder.glob("full-*/seed-0/metrics.jsonl"))
    first, last = map(json.loads, metrics.read_text().splitlines())
    lines = (first | {"val_top1": 99.0}, last | {"val_top1": 1.0})
    metrics.write_text("\n".join(map(json.dumps, lines)))
    assert resume(folder).rows[1].top1 == (1.0, done.rows[1].top1[1])


def test_the_same_command_goes_on_where_ctrl_c_stopped_it(done, shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    comparison = load_comparison(None, VARIANTS, shared)
    with pytest.raises(Stopped) as stopped:
        compare(comparison, reporter=(first := Notes(stop_at_step=7)))
    summary = compare(comparison, measure=False, reporter=(notes := Notes()))
    assert summary.folder == stopped.value.folder
    assert notes.trained == ["full, seed 0", "default, seed 1", "full, seed 1"]
    assert first.steps + notes.steps == 4 * 6
    assert runs(summary.folder) == runs(done.folder)
    assert summary.rows[0].cost is None
    assert resume(summary.folder, reporter=notes).rows[0].cost is not None
    assert first.steps + notes.steps == 4 * 6


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to catch")
def test_jobs_stop_with_their_parent_and_give_the_same_runs(done, folder):
    for run in folder.glob("*/seed-1"):
        shutil.rmtree(run)
    command = [sys.executable, "-m", "graphattn", "compare", "--resume", folder, "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Training full"))
        process.terminate()
        assert "--jobs 2" in process.stderr.read()  # this returns once no child holds the pipe
    assert process.returncode == 128 + signal.SIGTERM
    assert resume(folder, jobs=2).rows == done.rows
    assert runs(folder) == runs(done.folder)


@pytest.mark.slow
def test_jobs_save_without_being_terminated(shared, tmp_path, monkeypatch):
    """On Windows, `terminate` is a kill."""
    monkeypatch.setattr(BaseProcess, "terminate", BaseProcess.kill)
    wait, children = trials.wait, set()

    def until_one_trains(*args, **options):
        if not children and any(tmp_path.glob("*/seed-0/checkpoint.safetensors")):
            children.update(multiprocessing.active_children())
            signal.raise_signal(signal.SIGINT)
        return wait(*args, **options)

    monkeypatch.setattr(trials, "wait", until_one_trains)
    endless = load_comparison(None, ["default", "full"], shared | {"epochs": 1000, "seeds": 1})
    with pytest.raises(Stopped):
        compare(endless, tmp_path, jobs=2)
    assert 0 in {child.exitcode for child in children}


def test_variants_and_seeds_can_be_added_but_nothing_changed(shared, folder, tmp_path):
    more = load_comparison(None, [*VARIANTS, "op=gcn"], shared | {"seeds": 1})
    summary = compare(more, folder, reporter=(notes := Notes()))
    assert notes.trained == ["op=gcn, seed 0"]
    assert (summary.rows[2].verdict, len(summary.rows[0].top1)) == ("spread unknown", 1)

    other_data = str(write_npz(tmp_path / "other.npz", train=27))
    for changes, reason in (({"epochs": 3}, "epochs = 2"), ({"data": other_data}, "other images")):
        with pytest.raises(InputError, match=reason):
            compare(load_comparison(None, VARIANTS, shared | changes), folder)
    with pytest.raises(InputError, match="epochs cannot change"):
        resume(folder, {"epochs": 3})
    with pytest.raises(InputError, match="not the data"):
        resume(folder, {"data": other_data})
    with pytest.raises(InputError, match="holds something else"):
        compare(more, tmp_path)


def test_a_diverged_run_is_reported_and_not_tried_again(shared, tmp_path):
    wild = shared | {"lr": 1e30, "clip_grad": 0, "seeds": 1}
    summary = compare(load_comparison(None, VARIANTS, wild), tmp_path)
    assert [row.verdict for row in summary.rows] == ["diverged with 1 of 1 seed"] * 2
    resume(tmp_path, reporter=(notes := Notes()))
    assert notes.trained == []


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        (["default", "op=gatt"], "variant 'op=gatt'.*'gat'"),
        (["default", "op=gat"], "are the same model"),
        (["default", "width=32"], "may change only the attention"),
        (["default", "default"], "two variants are named"),
        (["default"], "2 to 100 variants"),
    ],
)
def test_a_wrong_variant_is_refused_before_anything_trains(variants, message, shared, tmp_path):
    with pytest.raises(InputError, match=message):
        compare(load_comparison(None, variants, shared), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command_compares_a_users_pattern_and_resumes_without_its_file(
    shared, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bar.txt").write_text("s U s")
    flags = ["--data", shared["data"], "--epochs", "1", "--seeds", "4,", "--backend", "torch"]
    with pytest.raises(SystemExit, match="0"):
        main(["compare", "default", "bar.txt", *flags, "--no-measure"])
    first = capsys.readouterr().out
    assert first.startswith("pat_nano on set.npz: 1 epoch, 1 seed")
    assert "spread unknown" in first
    (tmp_path / "bar.txt").unlink()
    shutil.rmtree(next(tmp_path.glob("runs/compare/bar-*/seed-4")))
    with pytest.raises(SystemExit, match="0"):
        main(["compare", "--resume", "runs/compare", "--no-measure"])
    assert capsys.readouterr().out == first
