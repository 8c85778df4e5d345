import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from automc.core import InputError
from tests.data.files import load, noise, pixels, whole

ROWS = TensorDataset(torch.arange(70.0)[:, None], torch.arange(70))


class Stream(IterableDataset):
    def __iter__(self):
        return (ROWS[row] for row in range(70))


class Noisy(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, row):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()]), row % 2


class Few:
    def __iter__(self):
        return iter(torch.randperm(70)[:10].tolist())


def read(source, **settings):
    return load({"train": source, "validation": source}, **settings).train


@pytest.mark.parametrize(
    ("source", "rows"),
    [
        (ROWS, range(70)),
        ([(np.float32([row]), np.int64(row)) for row in range(70)], range(70)),
        (Stream(), range(70)),
        (DataLoader(Stream(), 16, drop_last=True), range(70)),
        (DataLoader(ROWS, 16, shuffle=True, drop_last=True, num_workers=1), range(70)),
        (DataLoader(ROWS, 16, sampler=WeightedRandomSampler([1] * 70, 20)), range(70)),
        (DataLoader(ROWS, 2, sampler=SubsetRandomSampler([9, 3, 5]), drop_last=True), [3, 5, 9]),
        (DataLoader(ROWS, batch_sampler=[[4, 2], [2, 8]]), [2, 4, 8]),
        (DataLoader([ROWS[:40], ROWS[40:]], batch_size=None, shuffle=True), range(70)),
    ],
)
def test_each_example_comes_once_and_in_order(source, rows):
    split = read(source)
    assert split.targets.tolist() == whole(split)[:, 0].tolist() == list(rows)


def test_nests_keep_their_structure_and_dtypes_through_collate_fn():
    def collate(items):
        values, targets = default_collate(items)
        return {"ids": values.long(), "more": (values.half(), values[:, 0] > 1)}, targets

    inputs, targets = read(DataLoader(ROWS, 16, collate_fn=collate)).batch(torch.tensor([69, 1]))
    assert (inputs["ids"].tolist(), targets.tolist()) == ([[69], [1]], [69, 1])
    assert [each.dtype for each in (inputs["ids"], *inputs["more"])] == [torch.int64, torch.float32, torch.bool]


def test_random_transforms_follow_the_seed_and_leave_the_global_generators_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2], torch.get_rng_state()

    before = states()
    first, again, other = (whole(read(DataLoader(Noisy(), shuffle=True), seed=seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert (first != other).all()
    assert before[:3] == states()[:3]
    assert torch.equal(before[3], states()[3])


def test_pil_images_are_preprocessed_like_files():
    split = read([(Image.fromarray(each), name) for each, name in zip(noise(2), "ba", strict=True)])
    assert np.array_equal(pixels(split), noise(2))
    assert split.targets.tolist() == [1, 0]


def test_source_is_called_under_the_seed(tmp_path):
    (tmp_path / "made.py").write_text(
        "import torch\n"
        "def load():\n"
        "    return {'train': torch.utils.data.TensorDataset(torch.randn(20, 3), torch.arange(20) % 2)}\n"
    )
    first, again = (load(source=f"{tmp_path}/made.py:load") for _ in range(2))
    assert (len(first.train), len(first.validation), first.default_split) == (16, 4, True)
    assert first.digest == again.digest


class Huge(Dataset):
    def __len__(self):
        return 10**12

    def __getitem__(self, row):
        return torch.zeros(100), 0


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        ({"train": ROWS, "val": ROWS}, {}, r"has \['train', 'val'\]"),
        (ROWS, {}, "is a TensorDataset"),
        ({"train": []}, {}, "holds no examples"),
        ({"train": [{"x": 1}]}, {}, "pair of .* not a dict"),
        ({"train": [("text", 0)]}, {}, "hold a str"),
        ({"train": [(torch.zeros(2), torch.tensor([0, 1]))]}, {}, "row 0: a label must be one whole number"),
        ({"train": DataLoader([(torch.zeros(2), 0), (torch.zeros(3), 0)])}, {}, "change shape"),
        ({"train": DataLoader(ROWS, sampler=Few())}, {}, "other examples in each epoch"),
        ({"train": (1 / row for row in [0])}, {}, "failed after 0 examples: ZeroDivisionError"),
        ({"train": Huge()}, {}, "GB of memory"),
        ({"train": ROWS}, {"augment": ["flip"]}, "data.augment needs"),
        ({"train": ROWS}, {"image": {"mean": [0], "std": [1]}}, "tensors are used as they are"),
    ],
)
def test_bad_data_is_refused(given, settings, message):
    with pytest.raises(InputError, match=message):
        load(given, **settings)
