"""Real processes under torchrun, on the loopback interface."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from samples import results, small_config, write_npz

from graphattn.vision.models.store import load
from graphattn.vision.training import train

pytestmark = pytest.mark.slow

# Only the second process is signalled. All must stop at the same step, and go on from it.
STOP_AND_RESUME = """
import signal, sys
import torch.distributed as dist
from graphattn.vision.training import Stopped, load_config, resume, train
from graphattn.vision.training.learning import learner

dist.init_process_group("gloo")
update = learner.Learner.update
def update_and_signal(self, step, lr):
    if step == 3 and dist.get_rank() == 1:
        signal.raise_signal(signal.SIGTERM)
    return update(self, step, lr)

for model in ("gha_nano", "pat_nano"):
    config = load_config(None, {
        "data": sys.argv[1], "model": model, "model.drop_path": 0.2, "epochs": 2,
        "batch_size": 6, "accumulate": 2, "ema_decay": 0.9, "backend": "torch", "device": "cpu",
    })
    train(config, f"{model}-whole")
    learner.Learner.update = update_and_signal
    try:
        train(config, f"{model}-stopped")
    except Stopped as stop:
        print(stop, flush=True)
    learner.Learner.update = update
    resume(f"{model}-stopped")
dist.destroy_process_group()
"""


def torchrun(folder, *args, processes=2):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    if sys.platform == "win32":
        pytest.skip("it names the loopback interface, which Windows has under no fixed name")
    done = subprocess.run(
        [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", *args],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("model", ["gha_nano", "pat_nano"])
def test_two_processes_train_as_one_does(data, tmp_path, model):
    alone = train(small_config(data, model=model, accumulate=2, threads=1), tmp_path / "alone")
    flags = ["--config", "alone/config.toml", "--set", "accumulate=1", "--output", "pair"]
    assert torchrun(tmp_path, "-m", "graphattn", "train", *flags).count("Top-1") == 1

    lines = map(json.loads, (tmp_path / "pair" / "metrics.jsonl").read_text().splitlines())
    for line, expected in zip(lines, alone.history, strict=True):
        assert line["val_count"] == 7  # odd, and still each image once
        assert line == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(
        load(tmp_path / "pair").state_dict(), load(alone.folder).state_dict()
    )


def test_three_processes_stop_together_and_resume_to_the_same_bytes(tmp_path):
    # With three, the order of a sum matters. Batches of five leave one of the six parts empty,
    # and two processes have no image to validate.
    data = write_npz(tmp_path / "set.npz", train=15, test=1)
    (tmp_path / "script.py").write_text(STOP_AND_RESUME)
    assert torchrun(tmp_path, "script.py", data, processes=3).count("after step 4 of 6") == 6
    for model in ("gha_nano", "pat_nano"):
        assert results(tmp_path / f"{model}-stopped") == results(tmp_path / f"{model}-whole")
