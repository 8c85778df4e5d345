"""Data for embeddings and for a user's own task."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from automc.core import CustomTask, InputError
from automc.data import has_targets, take
from tests.data.files import load, whole

pytestmark = pytest.mark.filterwarnings("error")


def people(names, each=8):
    return [(torch.tensor([name]), f"p{name}") for name in names for _ in range(each)]


def own(train, task=None, **settings):
    return load({"train": train}, task="custom", custom=task or CustomTask(), **settings)


@pytest.mark.parametrize("count", [4, 5, 20])
def test_the_default_split_holds_out_whole_identities(count):
    data = load({"train": people(range(count))}, task="embedding")
    train, held = (set(whole(split).flatten().tolist()) for split in (data.train, data.validation))
    assert (len(held), train | held, train & held) == (max(2, count // 5), set(range(count)), set())
    assert (data.classes, set(data.validation.labels)) == ((), set(range(len(held))))


def test_identities_need_not_be_in_training_and_should_not():
    assert not load({"train": people([1, 2]), "validation": people([3, 4])}, task="embedding").warnings
    assert "'p2'" in load({"train": people([1, 2]), "validation": people([2, 4])}, task="embedding").warnings[0]
    with pytest.raises(InputError, match="needs four"):
        load({"train": people(range(3))}, task="embedding")


def test_only_identities_are_shuffled_in_runs():
    given = {"train": people(range(10)), "validation": people([1, 2])}
    split = load(given, task="embedding").train
    rows = split.shuffled(torch.Generator().manual_seed(1))
    runs = split.targets[rows].view(-1, 4)
    assert sorted(rows.tolist()) == list(range(80))
    assert (runs == runs[:, :1]).all()
    assert len(runs[:, 0].unique_consecutive()) > 10
    plain = load(given).train.shuffled(torch.Generator().manual_seed(1))
    assert torch.equal(plain, torch.randperm(80, generator=torch.Generator().manual_seed(1)))


class Keyed(CustomTask):
    def unpack(self, batch):
        return batch["image"], {"mask": batch["mask"], "name": batch["name"], "pair": batch["pair"]}


@pytest.mark.parametrize("batch_size", [None, 1, 2, 4])
def test_targets_keep_their_nest(batch_size):
    def source(last):
        items = [
            {"image": torch.full((1, 4, 4), at), "mask": torch.full((2, 4, 3), at), "name": name, "pair": [at, -at]}
            for at, name in enumerate("abcdefghi" + last)
        ]
        return DataLoader(items, batch_size) if batch_size else items

    data = own(source("j"), Keyed())
    images, targets = data.train.sample(11)
    rows = images[:, 0, 0, 0]
    assert (len(data.train), len(data.validation), has_targets(targets)) == (8, 2, True)
    assert torch.equal(targets["mask"], rows.view(-1, 1, 1, 1).expand(-1, 2, 4, 3))
    assert torch.equal(targets["pair"][1], -rows)
    assert take(targets, torch.tensor([3]))["name"].tolist() == ["abcdefghij"[rows[3]]]
    assert data.digest == own(source("j"), Keyed()).digest != own(source("k"), Keyed()).digest
    with pytest.raises(InputError, match="crop and flip"):
        own(source("j"), Keyed(), augment=["flip"])


def test_ragged_targets_are_objects():
    def items():
        return [(torch.tensor([at]), torch.arange(at)) for at in range(10)]

    def collate(pairs):
        return torch.stack([inputs for inputs, _ in pairs]), [target for _, target in pairs]

    data = own(items())
    inputs, targets = data.train.sample(3)
    assert (targets.dtype, list(map(len, targets))) == (object, inputs.flatten().tolist())
    assert data.digest == own(DataLoader(items(), 4, collate_fn=collate)).digest


def padded(pairs):
    ids, targets = (pad_sequence(each, batch_first=True, padding_value=-1) for each in zip(*pairs, strict=True))
    return {"first": ids[:, :1], "ids": ids}, targets


@pytest.mark.parametrize("task", ["classification", "custom"])
def test_batches_that_are_padded_apart_are_padded_together(task):
    pairs = [(torch.ones(at + 1).long(), torch.ones(at + 1 if task == "custom" else 1).long()) for at in range(5)]
    loader = DataLoader(pairs, 2, True, collate_fn=padded)
    data = load({"train": loader, "validation": loader}, task=task, custom=CustomTask() if task == "custom" else None)
    expected = [[1] * at + [-1] * (5 - at) for at in range(1, 6)]
    assert (whole(data.train)["ids"].tolist(), data.free_axes) == (expected, ((1, 1),))
    assert data.train.targets.tolist() == (expected if task == "custom" else [1] * 5)


def test_free_axes_are_counted_as_the_model_sees_them():
    given = {name: [(torch.zeros(3, 4, wide), 0)] for name, wide in (("train", 5), ("validation", 6))}
    assert load(given).free_axes == ((0, 3),)


class Looping(CustomTask):
    def evaluate(self, model, loader):
        return 0.0


def test_a_task_with_its_own_loop_gets_its_own_loaders():
    dataset = TensorDataset(torch.arange(10.0), torch.arange(10))
    given = {"train": DataLoader(dataset, 3), "validation": dataset}
    data = load(given, task="custom", custom=Looping())
    assert data.train.loader(5, True) is given["train"]
    assert data.validation.loader(5, False).dataset is dataset
    batches = list(load(given, task="custom", custom=CustomTask()).train.loader(6, False))
    assert [targets.tolist() for _, targets in batches] == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9]]
    with pytest.raises(InputError, match="'validation'"):
        own(dataset, Looping())


@pytest.mark.parametrize(
    ("cells", "expected"), [("2 0", [2, 0]), ("dog cat", [1, 0]), ("2 0.5", [[2], [0.5]]), ("-1 1", [[-1], [1]])]
)
def test_a_column_is_classes_or_values(tmp_path, cells, expected):
    path = tmp_path / "t.csv"
    path.write_text("x,label\n" + "".join(f"1,{cell}\n" for cell in cells.split()))
    data = load(train=str(path), validation=str(path), task="custom", custom=Looping())
    assert np.array_equal(data.train.labels, expected)
