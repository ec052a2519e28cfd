import multiprocessing

import numpy as np
import pytest
import torch
from samples import picture

from graphattn.vision.data.augment import Augment, Augmenter, shift_and_flip
from graphattn.vision.data.collection import ArrayImages
from graphattn.vision.data.loading import Batches, Job
from graphattn.vision.images.preprocessing import Preprocessing

ROWS = np.arange(12)
EACH = {
    "shift": 2,
    "flip": True,
    "random_crop": True,
    "auto_augment": "cifar10",
    "rand_augment": 9,
    "erasing": 0.5,
    "mixup": 0.8,
    "cutmix": 1.0,
}


def batches(channels=3, **settings):
    images = ArrayImages(np.stack([picture(row)[..., :channels] for row in ROWS]), ROWS % 3)
    view = Preprocessing((12, 16), (0.5,) * channels, (0.2,) * channels)
    return Batches(images, view, Augmenter(Augment(**settings), view, 3))


def test_shift_and_flip_reach_every_position_and_no_other():
    torch.manual_seed(0)
    pixels = torch.zeros(500, 5, 9, 2, dtype=torch.uint8)
    pixels[:, 2, 2, 1] = 1
    moved = shift_and_flip(pixels, 1, flip=True).nonzero()
    assert moved[:, 0].tolist() == list(range(500))
    expected = {(row, column, 1) for row in (1, 2, 3) for column in (1, 2, 3, 5, 6, 7)}
    assert set(map(tuple, moved[:, 1:].tolist())) == expected


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", Augment.model_fields)
def test_each_setting_changes_the_batch_by_its_seed_alone(name, channels):
    augmented, state = batches(channels, **{name: EACH[name]}), torch.get_rng_state()
    first = augmented[Job(ROWS, 1)]
    assert first.inputs.shape == (12, channels, 12, 16)
    assert not torch.equal(first.inputs, batches(channels)[Job(ROWS, 1)].inputs)
    assert not torch.equal(first.inputs, augmented[Job(ROWS, 2)].inputs)
    assert torch.equal(first.inputs, augmented[Job(ROWS, 1)].inputs)
    assert torch.equal(state, torch.get_rng_state())


def test_mixup_mixes_labels_as_it_mixes_pixels():
    plain, mixed = batches()[Job(ROWS)], batches(mixup=5)[Job(ROWS)]
    share = mixed.targets[1, 1]
    torch.testing.assert_close(mixed.targets[1], torch.tensor([1 - share, share, 0]))
    torch.testing.assert_close(mixed.inputs[1], plain.inputs[0].lerp(plain.inputs[1], share))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_make_the_same_batches():
    made, jobs = batches(**EACH), [Job(ROWS[seed:], seed) for seed in range(5)]
    with made.stream(jobs, workers=2) as stream:
        for job, batch in zip(jobs, stream, strict=True):
            assert torch.equal(batch.inputs, made[job].inputs)
            assert torch.equal(batch.targets, made[job].targets)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_send_bytes_and_live_until_the_batches_are_left():
    made, others = batches(**EACH), set(multiprocessing.active_children())
    assert made.read(Job(ROWS)).pixels.dtype == torch.uint8
    seen = []
    with made:
        for epoch in range(2):
            jobs = [Job(ROWS, 10 * epoch + step) for step in range(4)]
            with made.stream(jobs, workers=1) as stream:  # left before its end
                assert torch.equal(next(stream).inputs, made[jobs[0]].inputs)
            seen.append(set(multiprocessing.active_children()) - others)
    assert seen[0] == seen[1] != set()
    assert set(multiprocessing.active_children()) == others
