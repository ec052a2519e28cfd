import pytest
from samples import Notes

from graphattn.errors import InputError
from graphattn.vision.training import load_config
from graphattn.vision.training.settings.files import parse_assignment


def read(tmp_path, text, reporter=None):
    (tmp_path / "c.toml").write_text(text, "utf-8")
    return load_config(tmp_path / "c.toml", reporter=reporter)


@pytest.mark.parametrize(
    "line",
    [
        *("learning_rate: 0.01", "num_epochs 3", "Learning rate 0.01", "Batch Size: 32"),
        *("number of epochs 3", "dataset: photos", "--epochs 3", "mixup 0.8  # as in DeiT"),
        *("augment.flip false", "flip: False", "wd 1e-4", "training:"),
    ],
)
def test_a_setting_in_another_syntax_is_no_title(tmp_path, line):
    with pytest.raises(InputError, match="line 2"):
        read(tmp_path, f"Pets\n{line}\nlr = 0.1\n")


@pytest.mark.parametrize("title", ["Pets, second try", "Experiment 3", "Exported: 2024-05-01"])
def test_a_title_is_skipped_with_a_note(tmp_path, title):
    heard = Notes()
    assert read(tmp_path, f"# mine\n{title}\n\nlr = 0.1\n", heard).lr == 0.1
    assert heard.notes == [f"Skipping line 2 of {tmp_path / 'c.toml'} as a title: {title!r}."]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r'"C:\data\u2024x"', "C:/data/u2024x"),
        (r'"C:\u2024x"', "C:/u2024x"),
        (r"'pets\u2024x'", "pets/u2024x"),
        (r'"pets\new\train\"', "pets/new/train/"),
        (r'"C:\\pets\\"', "C:/pets/"),
        (r'"\\server\pets"', "//server/pets"),
        (r'"C:\\pets\\caf\u00e9"', "C:/pets/café"),
        (r'"my \"best\" pets"', 'my "best" pets'),
    ],
)
def test_a_path_is_kept(tmp_path, typed, meant):
    config = read(tmp_path, f"data = {typed}\ndistill = {{teacher = {typed}}}\n")
    assert config.data == config.distill.teacher == meant
    assert parse_assignment(f"data={typed}") == ("data", meant)
