"""What the trainer does for GPUs, Macs and Windows, on a CPU with stand-ins."""

import sys
from pathlib import Path

import pytest
import torch
from samples import Notes, results, small_config
from torch.torch_version import TorchVersion

from graphattn.errors import InputError
from graphattn.support import files
from graphattn.vision.training import Stopped, resume, train
from graphattn.vision.training.learning import loop
from graphattn.vision.training.learning.learner import Learner
from graphattn.vision.training.machine.device import check_machine, device_for
from graphattn.vision.training.machine.world import World
from graphattn.vision.training.storage.folder import RunFolder


class Heard(Notes):
    def __init__(self, action=bool):
        super().__init__()
        self.steps, self.action = [], action

    def step(self, *counts):
        self.steps.append((*counts, self.action()))


def test_a_t4_is_offered_float16(data, monkeypatch):
    world = World(torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)  # it counts emulation
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    check_machine(small_config(data, precision="bfloat16"), world)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    check_machine(small_config(data, precision="float16"), world)
    with pytest.raises(InputError, match="has no bfloat16; use --set precision=float16"):
        check_machine(small_config(data, precision="bfloat16"), world)


@pytest.mark.parametrize(
    ("changes", "last_without"),
    [
        ({}, "2.3.1"),
        ({"precision": "bfloat16"}, "2.5.1"),
        ({"precision": "float16"}, "2.7.1"),
        ({"compile": True}, "2.7.1"),
    ],
)
def test_what_old_torch_lacks_on_a_mac_is_refused(data, monkeypatch, changes, last_without):
    config, world = small_config(data, **changes), World(torch.device("mps"))
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.10.0"))
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: True, raising=False)
    check_machine(config, world)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.4.0"))
    check_machine(small_config(data), world)
    monkeypatch.setattr(torch, "__version__", TorchVersion(last_without))
    with pytest.raises(InputError, match=f"on mps needs torch .* got {last_without}"):
        check_machine(config, world)


def test_macos_13_is_offered_float16(data, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.10.0"))
    monkeypatch.setattr(
        torch.backends.mps, "is_macos_or_newer", lambda *since: since <= (13, 6), raising=False
    )
    with pytest.raises(InputError, match="mps has no bfloat16; use --set precision=float16"):
        check_machine(small_config(data, precision="bfloat16"), World(torch.device("mps")))


def test_a_mac_trains_laptop_models_on_its_cpu_and_says_why(data, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert device_for(small_config(data, device="mps")) == "mps"
    for model in ("pat_s", "timm/convnext_nano"):
        assert device_for(small_config(data, device="auto", model=model)) == "auto"
    heard = Heard()
    train(small_config(data, device="auto", epochs=1), tmp_path, reporter=heard)
    resume(tmp_path, reporter=heard)
    assert sum("no fused attention kernels" in note for note in heard.notes) == 2


@pytest.mark.parametrize(
    "error",
    [
        torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("MPS backend out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
    ],
)
def test_running_out_of_memory_names_a_remedy_that_works(data, tmp_path, monkeypatch, error):
    loss = Learner._loss

    def within_memory(self, inputs, targets):
        if len(inputs) > 4:
            raise error
        return loss(self, inputs, targets)

    monkeypatch.setattr(Learner, "_loss", within_memory)
    with pytest.raises(Stopped, match=r"out of memory on 8 images.*--set accumulate=2") as caught:
        train(small_config(data, epochs=1), tmp_path)
    assert caught.value.resumable
    assert len(resume(tmp_path, {"accumulate": 2}).history) == 1


def test_gradients_have_their_weights_strides(data, tmp_path, monkeypatch):
    update, odd = Learner.update, []

    def checked(self, step, lr):
        graded = [(n, p) for n, p in self.model.named_parameters() if p.grad is not None]
        odd.append([name for name, p in graded if p.grad.stride() != p.stride()])
        return update(self, step, lr)

    monkeypatch.setattr(Learner, "update", checked)
    train(small_config(data, channels=1, epochs=1), tmp_path)
    assert odd == [[], [], []]


def test_reading_losses_late_changes_nothing(data, trained, tmp_path, monkeypatch):
    monkeypatch.setitem(loop.STEPS_UNREAD, "cpu", 2)
    heard = Heard()
    train(small_config(data, save_minutes=0), tmp_path, reporter=heard)
    assert results(tmp_path) == results(trained)
    assert [(step[0], step[2]) for step in heard.steps] == [
        (e, s) for e in (1, 2) for s in (1, 2, 3)
    ]


def test_a_loss_that_is_read_late_still_saves_no_spoilt_state(data, tmp_path, monkeypatch):
    loss, divisors = Learner._loss, [1, 1, 1, 0, 1, 1]
    monkeypatch.setitem(loop.STEPS_UNREAD, "cpu", 2)
    monkeypatch.setattr(Learner, "_loss", lambda *args: loss(*args) / divisors.pop(0))
    with pytest.raises(Stopped, match="non-finite loss after 3 steps"):
        train(small_config(data, save_minutes=0), tmp_path)
    assert all(t.isfinite().all() for t in RunFolder(tmp_path).read_checkpoint()[1].values())


def test_tf32_and_deterministic_hold_for_the_training_only(data, tmp_path):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.are_deterministic_algorithms_enabled()

    heard = Heard(switches)
    train(small_config(data, tf32=True, deterministic=True, epochs=1), tmp_path, reporter=heard)
    assert {step[-1] for step in heard.steps} == {(True, True)}
    assert switches() == (False, False)


def hold_open(monkeypatch, name, times):
    """Windows refuses to replace a file while a viewer has it open."""
    replace, left = Path.replace, [None] * times

    def unless_held(partial, path):
        if path.name == name and left:
            raise PermissionError(13, "Access is denied", left.pop())
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", unless_held)


def test_a_file_that_is_held_for_a_moment_is_waited_for(tmp_path, monkeypatch):
    hold_open(monkeypatch, "model", 2)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        files.write_atomically(tmp_path / "model", b"new")
    assert (tmp_path / "model").read_bytes() == b"new"


def test_a_viewer_does_not_stop_the_training(data, trained, tmp_path, monkeypatch):
    heard = Heard()
    monkeypatch.setattr(files, "PATIENCE", ())
    monkeypatch.setattr(
        "graphattn.vision.viz.curves.draw_curves",
        lambda *args: files.write_atomically(args[-1], b""),
    )
    hold_open(monkeypatch, "metrics.jsonl", 2)
    hold_open(monkeypatch, "curves.png", 100)
    train(small_config(data), tmp_path, reporter=heard)
    assert results(tmp_path) == results(trained)
    assert any("curves.png" in note and "has it open" in note for note in heard.notes)
