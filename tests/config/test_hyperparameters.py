import random
import re

import pytest

from automc.config import load_config
from automc.core import Choice, InputError, Range

SEARCHED = {
    "model": {
        "source": "torchvision.ops:MLP",
        "args": {"inputs": 16, "hidden": {"choices": [[64], [8, 8]]}, "depth": {"low": 2, "high": 6}},
    },
    "data": {"image": {"size": {"choices": [32, 24]}}},
    "methods": {"temperature": {"low": 1, "high": 4}},
    "train": {"lr": {"low": 1e-4, "high": 1e-2, "log": True}, "batch_size": {"low": 16, "high": 256, "log": True}},
}


def test_dimensions_are_named_by_dotted_key():
    assert load_config(SEARCHED).hyperparameters() == (
        Choice("model.args.hidden", ([64], [8, 8])),
        Range("model.args.depth", 2, 6, integer=True),
        Choice("data.image.size", (32, 24)),
        Range("methods.temperature", 1, 4),
        Range("train.batch_size", 16, 256, log=True, integer=True),
        Range("train.lr", 1e-4, 1e-2, log=True),
    )


def test_defaults_are_the_first_choice_and_the_middle():
    config = load_config(SEARCHED).fixed({})
    assert config.model.args == {"inputs": 16, "hidden": [64], "depth": 4}
    assert (config.data.image.size, config.methods.temperature, config.train.batch_size) == (32, 2.5, 64)
    assert config.train.lr == pytest.approx(1e-3)
    assert config.hyperparameters() == ()


def test_fixing_equals_overriding_and_leaves_the_original():
    rng = random.Random(0)
    config = load_config(SEARCHED)
    for _ in range(10):
        point = {
            d.name: rng.choice(d.options)
            if isinstance(d, Choice)
            else (rng.randint if d.integer else rng.uniform)(d.low, d.high)
            for d in config.hyperparameters()
        }
        assert config.fixed(point) == load_config(SEARCHED, [f"{key}={value}" for key, value in point.items()])
    assert config == load_config(SEARCHED)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.lr={low: 1, high: 0.1}", "train.lr: low (1) must be below high (0.1)"),
        ("train.weight_decay={low: 0, high: 1, log: true}", "train.weight_decay: a log range"),
        ("train.lr={low: 0, high: 1}", "train.lr: expected greater than 0"),
        ("train.lr={low: 0.1}", "train.lr.high: is missing"),
        ("train.lr={min: 0.1, max: 1}", "train.lr: expected a value, {low"),
        ("train.lr={low: 0.1, high: 1, logs: true}", "did you mean train.lr.log?"),
        ("train.lr={choices: []}", "train.lr.choices: expected at least 1"),
        ("train.optimizer={choices: [sgd, lion]}", "got 'lion'"),
        ("train.optimizer={low: 1, high: 2}", "not a range"),
        ("train.batch_size={low: 1.5, high: 8}", "train.batch_size: expected a whole number"),
        ("train.epochs={low: 1, high: 2}", "train.epochs: expected a number"),
    ],
)
def test_every_value_that_could_be_chosen_is_checked(override, words):
    with pytest.raises(InputError, match=re.escape(words)):
        load_config({}, [override])
