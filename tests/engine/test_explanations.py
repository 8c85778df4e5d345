"""What the report needs of the engine, and what a finished run leaves behind."""

import logging
import random
import shutil
import signal
from collections import Counter
from functools import partial

import mlflow
import numpy as np
import pytest
import torch

from automc.config import SpaceConfig
from automc.core import Metrics
from automc.engine._caller import keeping_the_callers_state, logged_to
from automc.engine.planning import ModelProfile
from automc.engine.results._effects import choice_effects
from automc.engine.trial._mistakes import find_mistakes
from automc.graph import analyse
from automc.surrogates import CostModel, DivergenceModel
from tests.engine import toy
from tests.engine.runs import call, outputs_of, summary_of
from tests.search_spaces.spaces import space_of


@pytest.mark.parametrize("seed", range(5))
def test_mistakes_agree_with_a_count_by_hand(seed):
    rng = random.Random(seed)
    labels = rng.choices(range(rng.randint(1, 30)), k=300)
    original, answers = ([label if rng.random() < 0.8 else rng.randrange(32) for label in labels] for _ in range(2))
    found = find_mistakes(*map(torch.tensor, (labels, original, answers)), ())
    rows = list(zip(labels, original, answers, strict=True))
    wrong = [(row, str(label), str(new)) for row, (label, old, new) in enumerate(rows) if label == old != new]
    assert [(each.row, each.label, each.predicted) for each in found.first] == wrong[:20]
    assert (found.newly_wrong, found.newly_right) == (len(wrong), sum(label == new != old for label, old, new in rows))
    lost = Counter()
    for label, old, new in rows:
        lost[label] += (label == old) - (label == new)
    shares = sorted((count / labels.count(label) for label, count in lost.items() if count > 0), reverse=True)
    assert [(each.baseline - each.best) / each.examples for each in found.classes] == pytest.approx(shares[:10])


def test_each_choice_says_what_it_saves():
    structure = analyse(toy.Net().eval(), toy.examples(2, 0)[0])
    space = space_of(structure, SpaceConfig(), ("macs",))
    sensitivities = {choice.name: {option: 1 / (1 + option) for option in choice.options} for choice in space.choices}
    costs = CostModel(space, Metrics(90, 1, 10**7, 1, 1), None)
    policy = space.policy(space.unpruned() | {"blocks.0.conv1.channels": 0, "blocks.1.conv1.channels": 8})
    effects = choice_effects(ModelProfile(space, costs, DivergenceModel(sensitivities)), policy, "macs")
    found = {each.change: (each.layers, each.taken, each.saving, each.sensitivity) for each in effects}
    # A block has two 3×3 convolutions between 32 channels and its own, on 8×8 pixels.
    macs = 2 * 9 * 32 * 64
    assert found["removing blocks.0"] == (("blocks.0.conv1", "blocks.0.conv2"), True, 32 * macs, 1)
    assert found["narrowing to 8 channels"] == (("blocks.1.conv1",), True, 24 * macs, 1 / 9)
    assert found["removing blocks.1"] == (("blocks.1.conv1", "blocks.1.conv2"), False, 8 * macs, 1)
    assert {name for each in effects for name in each.layers} == structure.layers.keys() - {"head"}


def test_a_run_names_its_mistakes_holds_each_file_once_and_restores_best(project, default_store):
    settings = ["train.epochs=0", "output=runs/net", "tracking.experiment=team/nets"]
    apply = partial(call, "apply", "toy.yaml", "--prune=0.7", *settings)
    apply()
    run, (inputs, labels) = project / "runs/net", toy.examples(400, 1)
    summary = summary_of(run)
    was, now = (
        outputs_of(run / name / "model.onnx", inputs).argmax(1) == labels.numpy() for name in ("baseline", "best")
    )
    assert summary["mistakes"]["newly_wrong"] == (was & ~now).sum() > 0
    assert summary["best"]["standard_error"] == pytest.approx(100 * now.std() / 20, rel=0.1)
    assert "What it gets wrong" in (run / "report.html").read_text()

    files = {path.stat().st_ino: path.read_bytes() for path in run.parent.rglob("model.*")}
    assert len(set(files.values())) == len(files) and len(list(run.parent.rglob("model.onnx"))) >= 6
    assert str(project) not in (run / "best/manifest.json").read_text()
    assert mlflow.MlflowClient(summary["mlflow"]["uri"]).get_experiment_by_name("team/nets")

    before = (run / "best/model.onnx").read_bytes()
    shutil.rmtree(run / "best")
    assert f"Model:  {run / 'best/model.onnx'}" in apply().stdout.replace(" runs/", f" {project}/runs/")
    assert (run / "best/model.onnx").read_bytes() == before
    assert "sqlite:///" in apply("output=other", "tracking.uri=file:mlruns", expect=2).output
    assert not (project / "other").exists()


def test_the_callers_logging_signals_and_random_state_are_kept(tmp_path, capsys):
    def state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            signal.getsignal(signal.SIGUSR1),
        )

    before, logger = state(), logging.getLogger("a.library")
    with keeping_the_callers_state(), logged_to(tmp_path / "log"):
        # As Ray does, when it is first imported and run.
        logger.addHandler(handler := logging.StreamHandler())
        signal.signal(signal.SIGUSR1, lambda *_: None)
        logger.warning("during %s", (random.random(), np.random.rand(), torch.rand(1)))
    logger.warning("after")
    logger.removeHandler(handler)
    assert state() == before
    assert (tmp_path / "log").read_text().startswith("during") and capsys.readouterr().err == "after\n"
