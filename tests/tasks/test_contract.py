"""One suite that every registered task must pass. A new task adds its case to `CASES`, or to `test_text_tasks.py`."""

import pickle
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from PIL import Image
from torch import nn

from automc.config import json_schema, load_config
from automc.core import AGREEMENT, TASKS, InputError, UserObjects
from automc.data import take
from automc.engine.prepare._inputs import load_inputs
from automc.models import predict
from tests.texts import CASES as TEXT_CASES


def rows(target):
    """A linear model, and data whose targets follow from its outputs."""
    model, inputs = nn.Linear(12, 5), torch.randn(1000, 12)
    return model, [(each, target(outputs)) for each, outputs in zip(inputs, model(inputs).detach(), strict=True)]


def identities():
    centres = torch.randn(30, 12)
    return nn.Linear(12, 8), [(centres[at % 30] + 0.2 * torch.randn(12), at % 30) for at in range(300)]


class Boxes(nn.Module):
    def __init__(self):
        super().__init__()
        self.corner = nn.Linear(3, 2)

    def forward(self, images):
        corner = 0.7 * (8 * self.corner(images.mean((2, 3)) - 0.5)).sigmoid()[:, None]
        return torch.cat([corner, corner + 0.3], 2), torch.ones(len(images), 1), torch.zeros(len(images), 1).long()


def boxes():
    model, colours = Boxes(), torch.randint(256, (100, 3))
    corners = model(colours[..., None, None] / 255)[0].detach()
    return model, [
        (Image.new("RGB", (8, 8), tuple(colour)), {"boxes": 8 * box, "labels": [0]})
        for colour, box in zip(colours.tolist(), corners, strict=True)
    ]


def masks():
    model, images = nn.Conv2d(3, 4, 1), torch.randn(50, 3, 20, 24)
    return model, list(zip(images, model(images).argmax(1), strict=True))


CASES = {
    "classification": partial(rows, lambda outputs: int(outputs.argmax())),
    "multilabel": partial(rows, lambda outputs: (outputs > 0).float()),
    "regression": partial(rows, lambda outputs: outputs),
    "embedding": identities,
    "detection": boxes,
    "segmentation": masks,
}
"""Each returns a model, and a list of examples that it gets right."""
TEXT_METRICS = {"spearman", "neighbours"}
METRICS = [(name, metric) for name in CASES for metric in TASKS[name].metrics if metric not in TEXT_METRICS]


def prepared(name, **settings):
    torch.manual_seed(0)
    model, examples = CASES[name]()
    inputs = load_inputs(load_config({"task": name} | settings), UserObjects(model, {"train": examples}))
    # Workers get a copy.
    return pickle.loads(pickle.dumps(inputs.task)), inputs.original.model, inputs.data


def noisy(model, amount):
    """The model, with noise on its first output."""
    generator = torch.Generator().manual_seed(1)

    def outputs(inputs):
        first, *others = predict(model, inputs)
        return [first + amount * first.std() * torch.randn(first.shape, generator=generator), *others]

    return outputs


@pytest.mark.parametrize(("name", "metric"), METRICS)
@torch.no_grad()
def test_a_right_model_scores_well_and_noise_does_not(name, metric):
    task, model, data = prepared(name, metric=metric)
    targets = data.validation.targets
    (score, statistics), (worse, random) = (task.evaluate(noisy(model, each), data.validation) for each in (0, 100))
    assert (task.metric, score > 90, worse < score - 25) == (metric, True, True)
    assert (task.near_chance(statistics, targets), task.near_chance(random, targets)) == (False, True)
    assert 0 <= task.standard_error(statistics, targets) < 15


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_statistics_have_a_row_for_each_example_and_divergence_grows_with_noise(name):
    task, model, data = prepared(name)
    original, near, far = (task.statistics(noisy(model, each), data.validation) for each in (0, 0.1, 1))
    some = torch.tensor([7, 2, 9])
    torch.testing.assert_close(task.statistics(noisy(model, 0), data.validation, some), take(original, some))
    assert task.divergence(original, original, 4) == pytest.approx(0, abs=1e-4)
    assert 0 < task.divergence(near, original) < task.divergence(far, original)


@pytest.mark.parametrize("name", CASES)
def test_a_training_step_gives_gradients(name):
    task, model, data = prepared(name)
    inputs, targets = data.train.batch(data.train.shuffled(torch.Generator().manual_seed(0))[:32])
    with torch.no_grad():
        teacher = noisy(model, 1)(inputs)
    outputs, loss = task.training_step(model, inputs, targets, ())
    assert (loss is not None) == task.learns_from_labels
    (task.divergence(outputs, teacher, 2) + (0 if loss is None else loss)).backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in model.parameters())
    if task.has_loss:
        assert loss < task.loss(noisy(model, 100)(inputs), targets)


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_without_labels_the_original_agrees_with_itself(name):
    task, model, data = prepared(name, data={"label": "none"})
    score, statistics = task.evaluate(noisy(model, 0), data.validation)
    assert (task.metric, score, data.train.labelled) == (AGREEMENT, pytest.approx(100), False)
    torch.testing.assert_close(data.original_statistics, statistics)
    assert task.evaluate(noisy(model, 1), data.validation)[0] < 99


@pytest.mark.parametrize("name", CASES)
def test_the_default_split_and_a_pass_hold_each_example_once(name):
    data = prepared(name)[2]
    assert len(data.train) + len(data.validation) == len(CASES[name]()[1])
    order = data.train.shuffled(torch.Generator().manual_seed(0))
    assert order.tolist() != sorted(order.tolist()) == list(range(len(data.train)))


def test_every_task_has_a_case():
    # A language model is scored in a stream, and has tests of its own.
    assert CASES.keys() | TEXT_CASES.keys() | {"language_model"} == TASKS.keys()


def test_the_config_follows_the_registry(monkeypatch):
    with pytest.raises(InputError, match=r"task: expected classification, .* or file.py:MyTask, got 'counting'"):
        load_config({"task": "counting"})
    with pytest.raises(InputError, match=r"metric: expected one of accuracy, .* got 'exact'"):
        load_config({"metric": "exact"})
    monkeypatch.setitem(TASKS, "counting", replace(TASKS["regression"], name="counting", metrics=("exact",)))
    assert load_config({"task": "counting", "metric": "exact"}).task == "counting"
    assert {"enum": list(TASKS)} in json_schema()["properties"]["task"]["anyOf"]
    with pytest.raises(InputError, match="metric: counting takes exact, not f1"):
        load_config({"task": "counting", "metric": "f1"})


def test_checking_a_task_does_not_import_torch():
    program = "import sys, automc.config as c; c.load_config({'task': 'detection', 'metric': 'map50'})"
    subprocess.run([sys.executable, "-c", f"{program}; assert 'torch' not in sys.modules"], check=True)
