import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from graphattn.errors import InputError
from graphattn.vision.models import archive
from graphattn.vision.models.store import MODEL_FILE, load, load_classifier


def test_a_model_file_stands_alone(trained, tmp_path):
    first = load_classifier(trained)
    first.write(tmp_path / "copy.safetensors")
    assert (tmp_path / "copy.safetensors").read_bytes() == (trained / MODEL_FILE).read_bytes()
    state = torch.get_rng_state()
    model = load(tmp_path / "copy.safetensors")
    assert torch.equal(state, torch.get_rng_state())
    assert not any(module.training for module in model.modules())
    images = torch.randn(2, 3, 12, 16)
    assert torch.equal(model(images), first.model(images))


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        lambda content: content.replace(b"stripes", b"strides"),
    ],
)
def test_damage_is_noticed(trained, tmp_path, damage):
    (tmp_path / MODEL_FILE).write_bytes(damage((trained / MODEL_FILE).read_bytes()))
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        load(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    header = json.dumps({"format": archive.FORMAT + 1})
    save_file({"weight": torch.ones(1)}, tmp_path / MODEL_FILE, {"graphattn": header})
    with pytest.raises(InputError, match=r"has format 2.*upgrade"):
        load(tmp_path)


def test_other_files_are_told_apart(trained, tmp_path):
    save_file({"weight": torch.ones(1)}, tmp_path / "foreign.safetensors")
    for path, message in (
        (tmp_path / "foreign.safetensors", "not written by graphattn"),
        (trained / "checkpoint.safetensors", "holds a checkpoint, not a model"),
        (tmp_path, "has no model.safetensors"),
        (tmp_path / "nowhere", "no run folder"),
    ):
        with pytest.raises(InputError, match=message):
            load(path)


def test_a_pickle_is_not_run(tmp_path):
    (tmp_path / "witness").mkdir()

    class Deletes:
        def __reduce__(self):
            return shutil.rmtree, (str(tmp_path / "witness"),)

    torch.save(Deletes(), tmp_path / MODEL_FILE)
    with pytest.raises(InputError, match="not a safetensors file"):
        load(tmp_path)
    assert (tmp_path / "witness").exists()
