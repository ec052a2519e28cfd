import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from samples import At, ctrl_c, results, small_config, write_folders, write_npz

from graphattn.errors import InputError
from graphattn.vision.training import Reporter, Stopped, resume, train
from graphattn.vision.training.learning.learner import Learner
from graphattn.vision.training.learning.scoring import Scorer
from graphattn.vision.training.storage.folder import RunFolder

# Every source of randomness and of state, and a save after each step.
EVERYTHING = {
    "model__drop_path": 0.2,
    "augment__rand_augment": 9,
    "augment__mixup": 0.8,
    "augment__erasing": 0.5,
    "ema_decay": 0.9,
    "accumulate": 2,
    "save_minutes": 0,
    "threads": 1,
}

# The command line, which signals its whole process group in step 2 of epoch 2, as a shell would.
SIGNALLED = """
import os, sys
from graphattn.cli import main
from graphattn.vision.training import progress
def step(self, epoch, epochs, step, steps, loss):
    if (epoch, step) == (2, 2):
        os.killpg(0, int(sys.argv[1]))
progress.Lines.step = step
main(sys.argv[2:])
"""


def saved_step(run):
    return RunFolder(run).read_checkpoint()[0]["progress"]["step"]


@pytest.fixture
def halfway(data, tmp_path):
    """The run `trained`, stopped in its first epoch."""
    with pytest.raises(Stopped, match="saved after step 3 of 6"):
        train(small_config(data), tmp_path / "halfway", reporter=At(1, ctrl_c))
    return tmp_path / "halfway"


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows has no process groups to signal")
@pytest.mark.parametrize(
    ("model", "name", "workers"),
    [("gha_nano", "SIGKILL", 0), ("pat_nano", "SIGKILL", 0), ("gha_nano", "SIGTERM", 1)],
)
def test_a_killed_process_resumes_to_the_same_bytes(tmp_path, model, name, workers):
    number = getattr(signal, name)
    data = write_folders(tmp_path / "images", count=9)
    whole = train(small_config(data, model=model, **EVERYTHING), tmp_path / "whole").folder
    run = tmp_path / "my run"
    flags = ["--config", whole / "config.toml", "--output", run, "--workers", str(workers)]
    killed = subprocess.run(
        [sys.executable, "-c", SIGNALLED, str(int(number)), "train", *flags],
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=600,
    )
    if number == signal.SIGKILL:
        assert (killed.returncode, saved_step(run)) == (-9, 4), killed.stderr
    else:
        assert (killed.returncode, saved_step(run)) == (143, 6), killed.stderr
        assert killed.stderr.endswith(f"graphattn train --resume '{run}'\n")
    resume(run, {"workers": 0})
    assert results(run) == results(whole)


def test_a_crash_at_any_write_resumes_to_the_same_bytes(tmp_path, monkeypatch):
    """The folder changes only when a file is renamed, so these are all its possible states."""
    data, run, crashes = write_npz(tmp_path / "set.npz", train=9), tmp_path / "run", []
    rename = Path.replace

    def copy_then_rename(partial, path):
        crashes.append(shutil.copytree(run, tmp_path / f"crash{len(crashes)}"))
        (crashes[-1] / partial.name).write_bytes(b"half written")
        return rename(partial, path)

    config = small_config(data, **EVERYTHING)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_then_rename)
        train(config, run)
    assert len(crashes) >= 12
    train(config, crashes[0])  # not even the settings were saved: the command is simply repeated
    for crash in crashes:
        resume(crash)
        assert results(crash) == results(run), crash.name


def test_ctrl_c_saves_and_gives_the_handler_back(halfway, trained):
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resume(halfway)
    assert results(halfway) == results(trained)


def test_ctrl_c_during_validation(data, trained, tmp_path, monkeypatch):
    score = Scorer.score
    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "score", lambda *args: ctrl_c() or score(*args))
        with pytest.raises(Stopped, match="after step 3"):
            train(small_config(data), tmp_path)
    resume(tmp_path)
    assert results(tmp_path) == results(trained)


def test_ctrl_c_after_the_last_step_is_not_lost(data, tmp_path):
    class AtTheEnd(Reporter):
        def epoch(self, *args):
            ctrl_c()

    with pytest.raises(Stopped, match="after step 3 of 3"):
        train(small_config(data, epochs=1), tmp_path, reporter=AtTheEnd())


def test_a_full_disk_leaves_the_last_checkpoint_whole(data, trained, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(Stopped, match="No space left"):
        train(
            small_config(data), tmp_path, reporter=At(2, lambda: patch.setattr(os, "fsync", full))
        )
    assert saved_step(tmp_path) == 3
    assert not list(tmp_path.glob("*.partial"))
    resume(tmp_path)
    assert results(tmp_path) == results(trained)


def test_a_non_finite_loss_keeps_the_last_good_state(data, trained, tmp_path, monkeypatch):
    loss = Learner._loss
    with monkeypatch.context() as patch:
        poison = At(2, lambda: patch.setattr(Learner, "_loss", lambda *args: loss(*args) / 0))
        with pytest.raises(Stopped, match="non-finite loss after 5 steps") as caught:
            train(small_config(data), tmp_path, reporter=poison)
    assert not caught.value.resumable
    resume(tmp_path)
    assert results(tmp_path) == results(trained)


def test_a_learning_rate_that_explodes_is_stopped(data, tmp_path):
    with pytest.raises(Stopped, match="non-finite"):
        train(small_config(data, lr=1e30, save_minutes=0), tmp_path)
    assert all(t.isfinite().all() for t in RunFolder(tmp_path).read_checkpoint()[1].values())


def test_nothing_is_overwritten(data, trained, tmp_path):
    before = results(trained)
    with pytest.raises(InputError, match=r"already holds a run.*--resume"):
        train(small_config(data, seed=1), trained)
    assert len(resume(trained).history) == 2
    assert results(trained) == before
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        train(small_config(data), tmp_path)


def test_two_trainings_cannot_share_a_folder(data, tmp_path, monkeypatch):
    monkeypatch.setattr("graphattn.support.locking.LOCK_SECONDS", 0.01)
    with pytest.raises(InputError, match="another training is using"):
        train(small_config(data), tmp_path, reporter=At(1, lambda: resume(tmp_path)))


def test_a_resume_refuses_other_settings(halfway):
    with pytest.raises(InputError, match="epochs cannot change from 2 to 5"):
        resume(halfway, {"epochs": 5})
    file = halfway / "config.toml"
    file.write_text(file.read_text().replace("flip = false", "flip = true"))
    with pytest.raises(InputError, match=r"augment\.flip cannot change"):
        resume(halfway)


def test_the_data_may_move_but_not_change(data, halfway, trained, tmp_path):
    with pytest.raises(InputError, match="not the data that this run began with"):
        resume(halfway, {"data": write_npz(tmp_path / "other.npz", train=25)})
    resume(halfway, {"data": shutil.copy(data, tmp_path / "moved.npz")})
    assert results(halfway) == results(trained)


def test_a_damaged_or_missing_checkpoint_changes_nothing(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "checkpoint.safetensors").write_bytes(b"\0" * 100)
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
        resume(run)
    (run / "checkpoint.safetensors").unlink()
    with pytest.raises(InputError, match="--finetune"):
        resume(run)
    assert results(run) == results(trained)
