from dataclasses import asdict, replace

import pytest

from automc.core import Entry, LayerPolicy, Metrics, Policy, Summary, Trial, TrialCounts


@pytest.fixture
def trials():
    """The baseline, the best, an estimate that was stopped, and a failure."""
    whole = Policy(layers={name: LayerPolicy(32) for name in ("stem", "block.conv", "block2.conv")})
    layers = {"stem": LayerPolicy(32, 8, 8), "block2.conv": LayerPolicy(16, 8, 8)}
    small = Policy(layers=layers, removed_blocks=("block",), overrides={"train.lr": 0.003})
    metrics = Metrics(93.3, 5.0, 125_485_696, 853_018, 3_420_000)
    baseline = Trial(0, "completed", "untouched", whole, metrics=metrics, reward=0.0, met=True, baseline_latency_ms=5.0)
    metrics = Metrics(92.5, 2.0, 60_000_000, 400_000, 342_000)
    best = replace(baseline, number=1, fidelity="long", origin="tpe", policy=small, metrics=metrics, reward=0.9)
    return [
        baseline,
        replace(best, losses=((64, 1.5), (128, 0.5)), scores=((64, 90.0), (128, 92.0)), started=20.0, seconds=30.0),
        replace(best, number=2, status="stopped", estimate=True, metrics=replace(metrics, score=88.0)),
        Trial(
            3, "failed", "short", small, error="[bold]<b>out</b> of\x1b[2J memory[/x]", traceback="Traceback:\n  here"
        ),
    ]


@pytest.fixture
def summary(trials):
    baseline = Entry(**asdict(trials[0].metrics), test_score=93.4, trial=0, speedup=1.0, path="baseline")
    best = Entry(**asdict(trials[1].metrics), test_score=None, trial=1, speedup=2.5, path="best")
    return Summary(
        status="met",
        name="resnet",
        goal="the least latency",
        metric="accuracy",
        seconds=125.0,
        hardware="a CPU",
        baseline=baseline,
        best=best,
        front=(baseline, replace(best, path="front/1")),
        trials=TrialCounts(2, 1, 1),
        left_whole={"stem": "it feeds a residual sum"},
        phases={"prepare": 25.0, "search": 100.0},
        importances={"train.lr": 0.75},
    )
