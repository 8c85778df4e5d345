import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from automc.core import InputError
from automc.data import Split
from automc.data._tokens import TokenSplit
from tests.data.files import load, noise, pixels, whole

pytestmark = pytest.mark.filterwarnings("error")


def pictures(images, **settings):
    source = [(Image.fromarray(each), 0) for each in images]
    return load({"train": source, "validation": source[:1]}, **settings).train


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_each_example_gets_its_own_crop_and_flip():
    image = noise(1, side=16)[0, :8]
    split = pictures([image] * 400, augment=["crop", "flip"])
    padded = np.pad(image, ((1, 1), (2, 2), (0, 0)))
    crops = [padded[y : y + 8, x : x + 16] for y in range(3) for x in range(5)]
    expected = {each.tobytes() for crop in crops for each in (crop, crop[:, ::-1])}
    assert {each.tobytes() for each in pixels(split, seeded(0))} == expected
    assert (pixels(split) == image).all()


def test_augmentation_draws_only_from_its_generator():
    split, state = pictures(noise(20), augment=["flip", "crop"]), torch.get_rng_state()
    assert torch.equal(whole(split, seeded(0)), whole(split, seeded(0)))
    assert not torch.equal(whole(split, seeded(0)), whole(split, seeded(1)))
    assert torch.equal(state, torch.get_rng_state())


def test_tensors_are_augmented_like_pictures():
    split = pictures(noise(20), augment=["crop", "flip"])
    source = TensorDataset(whole(split).contiguous(), split.targets)
    tensors = load({"train": source, "validation": source}, augment=["crop", "flip"]).train
    assert torch.equal(whole(tensors, seeded(0)), whole(split, seeded(0)))
    assert whole(tensors).is_contiguous(memory_format=torch.channels_last)


def test_resizing_is_antialiased_as_pillow_does_it():
    images = noise(3, side=32)
    small = pictures(images).resized(12)
    expected = np.stack([Image.fromarray(each).resize((12, 12), Image.Resampling.BILINEAR) for each in images])
    assert np.abs(pixels(small).astype(int) - expected).max() <= 1
    assert whole(small).dtype == torch.float32
    assert whole(small).is_contiguous(memory_format=torch.channels_last)


def test_a_split_works_from_read_only_shared_memory():
    split, buffers = pictures(noise(20), augment=["flip", "crop"]), []
    header = pickle.dumps(split, protocol=5, buffer_callback=buffers.append)
    shared = pickle.loads(header, buffers=[bytes(each) for each in buffers])
    assert len(header) < 1000
    assert torch.equal(whole(shared, seeded(0)), whole(split, seeded(0)))
    assert torch.equal(shared.targets, split.targets)


@pytest.mark.parametrize("seed", range(10))
def test_the_default_split_is_a_stratified_partition(seed):
    rng = np.random.default_rng(seed)
    counts = np.r_[1, rng.integers(2, 80, rng.integers(1, 12))]
    labels = torch.from_numpy(rng.permutation(np.repeat(np.arange(len(counts)), counts)))
    data = load({"train": TensorDataset(torch.arange(len(labels)), labels)}, seed)
    assert sorted(torch.cat([whole(data.train), whole(data.validation)]).tolist()) == list(range(len(labels)))
    assert torch.equal(data.validation.targets, labels[whole(data.validation)])
    assert len(data.train.targets.unique()) == len(counts)
    assert np.abs(np.bincount(data.validation.targets, minlength=len(counts)) - 0.2 * counts).max() < 2


def test_grey_images_too_can_take_the_layout_that_view_needs():
    split = Split(np.zeros((2, 8, 8, 1), np.float32), np.zeros(2, np.int64), channels_last=False)
    assert torch.nn.Conv2d(1, 4, 3)(split.batch(torch.arange(2))[0]).is_contiguous()


def test_a_blend_is_mostly_its_own_image_and_never_has_an_empty_border():
    white, black = np.ones((8, 8, 3), np.float32), np.zeros((8, 8, 3), np.float32)
    split = Split(np.stack([white, black] * 50), np.arange(100) % 2, ("crop", "flip"))
    blends, targets = split.mixup(torch.arange(100), torch.Generator().manual_seed(0))
    assert targets.tolist() == [0, 1] * 50
    assert 0.5 <= blends[::2].min() < 0.6
    assert 0.4 < blends[1::2].max() <= 0.5


def test_a_users_transform_follows_the_generator_and_its_code_is_in_the_digest(tmp_path):
    def loaded(body, **settings):
        (tmp_path / "mine.py").write_text(f"import random, torch\ndef change(image):\n    return {body}\n")
        source = [(Image.fromarray(each), 0) for each in noise(6)]
        return load({"train": source, "validation": source}, augment=f"{tmp_path}/mine.py:change", **settings)

    data, state = loaded("image.roll(random.randrange(8), 1).roll(int(torch.randint(8, ())), 2)"), torch.get_rng_state()
    assert torch.equal(whole(data.train, seeded(0)), whole(data.train, seeded(0)))
    assert not torch.equal(whole(data.train, seeded(0)), whole(data.train, seeded(1)))
    assert torch.equal(state, torch.get_rng_state())
    assert data.digest != loaded("image").digest
    red = loaded("image * torch.tensor([1, 0, 0]).byte().view(3, 1, 1)", image={"color": "bgr"}).train
    assert np.array_equal(pixels(red, seeded(0)), noise(6)[..., ::-1] * [0, 0, 1])
    for body, message in {"image[:, 1:]": r"not .* \(3, 7, 8\)", "image / 255": "float32", "1 / 0": "Zero"}.items():
        with pytest.raises(InputError, match=message):
            loaded(body)


def test_timed_inputs_are_cut_or_tiled():
    split = pictures(noise(3))
    timed = split.timed(2, {0: (3, 5, 20)})
    assert torch.equal(timed, split.sample(2)[0].repeat(1, 1, 1, 3)[:, :, :5, :20])
    assert timed.is_contiguous(memory_format=torch.channels_last)


def test_a_sample_of_texts_may_be_longer_than_any_and_has_no_padding():
    arrays = {"input_ids": np.array([[7, 8, 9], [5, 0, 0]]), "attention_mask": np.array([[1, 1, 1], [1, 0, 0]])}
    sample, _ = TokenSplit(arrays, np.arange(2), length=5).sample(1)
    assert {name: each.tolist() for name, each in sample.items()} == {
        "input_ids": [[7, 8, 7, 8, 9]],
        "attention_mask": [[1] * 5],
    }
