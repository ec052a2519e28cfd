import json

import pytest
import torch
import transformers as hf
from families import small_config, small_model
from PIL import Image

from graphattn.cli import main


@pytest.fixture
def bench(tmp_path, capsys):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
    hf.Dinov2Model(hf.Dinov2Config(**sizes, image_size=16)).save_pretrained(tmp_path)
    hf.BitImageProcessor().save_pretrained(tmp_path)
    Image.fromarray(torch.randint(256, (30, 40, 3), dtype=torch.uint8).numpy()).save(
        tmp_path / "a.png"
    )

    def run(*flags):
        with pytest.raises(SystemExit) as stop:
            main(["bench", f"hf/{tmp_path}", *(f.replace("@", f"{tmp_path}/") for f in flags)])
        return stop.value.code, *capsys.readouterr()

    return run


def test_it_gives_speed_and_closeness_for_each_exact(bench):
    flags = "--image", "@a.png", "--image", "@a.png", "--size", "32x48"
    code, out, _ = bench(*flags, "--exact", "8", "--exact", "96", "--json")
    original, few, every = json.loads(out)["results"]
    assert code == 0
    assert every["patches"] == original["patches"] == pytest.approx(1)
    assert 0.9 < few["worst_image"] == few["patches"] <= every["patches"]
    assert few["seconds"]["median"] > 0
    assert "original at 24×36" in bench(*flags)[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "give --image"),
        (("--image", "@a.png", "--size", "30"), "whole patches of 4×4 pixels, such as 32×32"),
        (("--image", "@b.png", "--size", "32"), "b.png"),
        (("--image", "@a.png", "--op", "gat"), "has its own layers"),
    ],
)
def test_mistakes(bench, flags, message):
    code, _, said = bench(*flags)
    assert code == 2
    assert message in " ".join(said.split())


def test_a_text_model_is_timed_against_its_default_attention(tmp_path, capsys):
    small_model(small_config("mistral"), "sdpa", hf.AutoModelForCausalLM).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(f"bench hf/{tmp_path} --tokens 512 --train --seconds 0 --json".split())
    reading, generating = (table["results"] for table in json.loads(capsys.readouterr().out))
    assert [row["name"] for row in reading + generating] == ["graphattn", "sdpa"] * 2
    assert all(row["backward"]["median_ms"] > 0 for row in reading)
    assert reading[0]["paths"]
    assert "of its forward pass" in reading[0]["notes"][0]
