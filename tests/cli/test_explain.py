import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from samples import CLASSES, write_picture

import graphattn as ga
from graphattn.cli import main
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.models.classifier import ImageClassifier
from graphattn.vision.viz import neighbours
from graphattn.vision.viz.explanation import _close_up, backdrop
from graphattn.vision.viz.neighbours import find_neighbours

SIZE = (20, 28)
STEPS = Preprocessing(SIZE, (0.5,) * 3, (0.25,) * 3)


def untrained(name, **options):
    torch.manual_seed(0)
    return ga.create_model(name, num_classes=3, img_size=SIZE, backend="torch", **options).eval()


@pytest.fixture
def explain(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_picture(tmp_path / "in.png", 2)
    for name in ("gha_nano", "pat_nano"):
        (tmp_path / name).mkdir()
        ImageClassifier(untrained(name), CLASSES, STEPS).write(Path(name, "model.safetensors"))
    load = ImageClassifier.rebuild  # on `torch`, so that no kernel is compiled
    monkeypatch.setattr(ImageClassifier, "rebuild", lambda *args: load(*args[:2], "torch"))

    def run(*args, code=0):
        with pytest.raises(SystemExit) as caught:
            main(["explain", *args])
        printed = capsys.readouterr()
        assert caught.value.code == code, printed.err
        return printed.err if code else printed.out

    return run


@pytest.mark.parametrize(
    ("name", "options", "layer", "grid", "stride"),
    [
        ("gha_nano", {}, 1, (5, 7), 4),
        ("gha_nano", {"pattern": "halo(2, 1)"}, 3, (5, 7), 4),
        ("pat_nano", {}, 0, (10, 14), 2),
        ("pat_nano", {}, -1, (3, 4), 8),
    ],
)
def test_the_weights_rebuild_what_the_patch_received(name, options, layer, grid, stride):
    model, image, seen = untrained(name, **options), torch.randn(1, 3, *SIZE), {}
    attention = [m for m in model.modules() if isinstance(m, ga.GraphAttention)][layer]
    with attention.op.register_forward_hook(lambda _, args, out: seen.update(v=args[3], out=out)):
        model(image)
    heads = [find_neighbours(model, image, layer, (2, 1), h) for h in range(attention.heads)]
    node = 2 * grid[1] + 1
    for head, found in enumerate(heads):
        assert (found.weights.shape, found.stride) == (grid, stride)
        received = torch.tensor(np.nan_to_num(found.weights)).flatten().float() @ seen["v"][0, head]
        torch.testing.assert_close(received, seen["out"][0, head, node])
        np.testing.assert_array_equal(found.matrix[node], found.weights.ravel())

    mean, each = find_neighbours(model, image, layer, (2, 1)), [found.matrix for found in heads]
    np.testing.assert_array_equal(np.isnan(mean.matrix), np.isnan(each).all(0))
    np.testing.assert_allclose(np.nan_to_num(mean.matrix), np.nan_to_num(each).mean(0))


@pytest.mark.parametrize("op", ["gcn", "gin"])
def test_operators_without_attention_show_their_edges(op):
    found = find_neighbours(
        untrained("pat_nano", pattern="cross(1)", op=op), torch.ones(1, 3, *SIZE)
    )
    assert {place[:2] for place in found.ranked()} == {(4, 7), (5, 6), (5, 7), (5, 8), (6, 7)}


def test_a_large_matrix_is_drawn_in_blocks(monkeypatch):
    model, image = untrained("pat_nano"), torch.randn(1, 3, *SIZE)
    whole = find_neighbours(model, image).matrix
    monkeypatch.setattr(neighbours, "MATRIX_SIDE", 40)
    blocks = np.fmax.reduce(whole.reshape(35, 4, 35, 4), axis=(1, 3))
    np.testing.assert_array_equal(find_neighbours(model, image).matrix, blocks)


@pytest.mark.parametrize("patch", [(0, 0), (11, 17), (23, 29)])
def test_a_close_up_of_a_fine_grid_holds_every_neighbour(patch):
    found = find_neighbours(untrained("pat_nano"), torch.randn(1, 3, 48, 60), patch=patch)
    rows, columns = _close_up(found)
    assert len(rows) == len(columns) <= 10
    assert all(row in rows and column in columns for row, column, _ in found.ranked())


def test_a_model_without_graphs_is_refused():
    with pytest.raises(ValueError, match="only a GHA or PAT model"):
        find_neighbours(torch.nn.Flatten(), torch.ones(1, 3, *SIZE))


def test_the_backdrop_is_the_models_crop_in_more_detail(tmp_path):
    wide = Image.new("RGB", (400, 100), "red")
    wide.paste("blue", (120, 0, 280, 100))
    wide.save(tmp_path / "wide.png")
    assert backdrop(tmp_path / "wide.png", STEPS).getcolors() == [(140 * 100, (0, 0, 255))]


@pytest.mark.parametrize(("run", "patch"), [("gha_nano", "2,3"), ("pat_nano", "5,7")])
def test_the_command_prints_and_draws(explain, run, patch):
    assert f"In layer 0, patch {patch} hears" in explain(run, "in.png")
    pixels = np.asarray(Image.open(f"{run}/explain.png").convert("RGB"))
    for panel in np.array_split(pixels, 3, axis=1):  # each marks the patch in red
        assert ((panel[..., 0] > 220) & (panel[..., 1:] < 90).all(-1)).sum() > 50


def test_json_lists_every_neighbour_by_weight(explain, tmp_path):
    flags = ("--layer", "-2", "--patch", "4,6", "--head", "1", "--output", "e.svg", "--json")
    result = json.loads(explain("gha_nano", "in.png", *flags))
    weights = [neighbour["weight"] for neighbour in result["neighbours"]]
    assert (result["layer"], result["head"], result["patch"]) == (2, 1, [4, 6])
    assert weights == sorted(weights, reverse=True)
    assert sum(weights) == pytest.approx(1)
    assert "<svg" in (tmp_path / "e.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["in.png", "--layer", "4"], "layers run from 0 to 3, got 4"),
        (["in.png", "--head", "2"], "heads run from 0 to 1, got 2"),
        (["in.png", "--patch", "5,0"], "5×7 patches, from 0,0 to 4,6; got 5,0"),
        (["in.png", "--patch", "7"], "a row and a column"),
        (["in.png", "--output", "e.txt"], "picture format"),
        (["in.png", "--output", "./in.png"], "would replace the image"),
        (["absent.png"], "cannot read absent.png"),
    ],
)
def test_mistakes(explain, args, message):
    assert message in explain("gha_nano", *args, code=2)
