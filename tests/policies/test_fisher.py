"""Ranking by the Fisher information, and the path that a wide text encoder takes through it."""

import math
from dataclasses import replace
from time import monotonic

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from automc.config import load_config
from automc.core import LayerPolicy, Policy, Scheme, UserObjects
from automc.engine.planning import Clock, Placement, TrialRequest
from automc.engine.prepare._profiling import Profiler
from automc.engine.trial._runner import Assignment, TrialRunner
from automc.graph import analyse, apply_plan
from automc.policies import RANKINGS, Pruner, Ranking, bfloat16_products, by_fisher, measure_fisher
from automc.policies.importance._fisher import FisherFactors
from automc.runtimes import LatencyTimer
from automc.tracking import Progress
from tests import texts
from tests.engine.runs import trials_here


def squared_error(outputs, original):
    return F.mse_loss(outputs[0], original[0])


def kl(outputs, original):
    return F.kl_div(outputs[0].log_softmax(1), original[0].softmax(1), reduction="batchmean")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 48), nn.ReLU(inplace=True), nn.Linear(48, 32), nn.Linear(32, 3)).eval()


def ranked(model, sample, divergence, out_of_time=lambda: False):
    structure = analyse(model, sample[:2])
    factors = measure_fisher(model, structure, sample.split(256), divergence, out_of_time)
    return structure, by_fisher(model, structure, factors, lambda: False)


@torch.no_grad()
def divergence_at(width, model, structure, rankings, sample, divergence):
    pruned = Pruner(model, structure, sample, Scheme()).apply(Policy(layers={"0": LayerPolicy(width)}), rankings)
    unseen = torch.randn(2048, 24)
    return float(divergence([pruned.model(unseen)], [model(unseen)]))


@pytest.mark.parametrize("divergence", [squared_error, kl])
@pytest.mark.parametrize("width", [12, 24])
def test_the_divergence_of_a_cut_is_predicted_without_a_probe(divergence, width):
    model, sample = network().requires_grad_(False), torch.randn(2048, 24)
    structure, rankings = ranked(model, sample, divergence)
    measured = divergence_at(width, model, structure, rankings, sample, divergence)
    assert 0.6 < rankings["0"].losses[48 - width - 1] / measured < 1.7


def test_channels_that_the_outputs_do_not_depend_on_go_first():
    model, sample = network(), torch.randn(2048, 24)
    with torch.no_grad():
        # The first 16 channels reach only outputs of the next layer that nothing reads.
        model[2].weight[16:, :16], model[3].weight[:, :16] = 0, 0
        model[2].weight[:16, :16] *= 2
    structure, rankings = ranked(model, sample, kl)
    plain = RANKINGS["reconstruct"](model, structure, sample, None)
    ours, theirs = (divergence_at(28, model, structure, each, sample, kl) for each in (rankings, plain))
    assert ours < theirs / 2


@pytest.mark.parametrize("seed", range(3))
def test_the_inputs_covariance_is_right_where_only_a_distant_class_token_has_gradients(seed):
    torch.manual_seed(seed)
    inputs, gradients = torch.randn(6, 16, 8, 24), torch.zeros(6, 16, 8, 48)
    inputs[:, :, 0] = 100 + 0.01 * (inputs[:, :, 0] + torch.randn(6, 1, 24))
    gradients[1:, :, 0] = torch.randn(5, 16, 48)
    factors = FisherFactors(analyse(network(), torch.randn(2, 24)).layers["0"])
    with bfloat16_products():
        for batch in zip(inputs, gradients, strict=True):
            factors.add(*batch)
    weights = gradients.flatten(0, 2).norm(dim=1).double()
    wanted = torch.cov(inputs.flatten(0, 2).T.double(), correction=0, aweights=weights).float()
    assert (factors.of_inputs() - wanted).norm() < 0.05 * wanted.norm()


def test_one_batch_is_measured_however_late_it_is():
    model, sample = network(), torch.randn(1024, 24)
    assert ranked(model, sample, kl, lambda: True)[1] == ranked(model, sample[:256], kl)[1]


@pytest.mark.parametrize("seed", range(5))
def test_a_ranking_that_is_inherited_cuts_what_the_original_would(seed):
    model, sample = network(), torch.randn(2, 24)
    structure, order = analyse(model, sample), np.random.default_rng(seed).permutation(48)
    first = structure.plan({"0": order[:20]}, [])
    inherited = Ranking(tuple(order.tolist()), tuple(range(48))).after(first, structure.groups["0"])
    second = analyse(apply_plan(model, first), sample).plan({"0": np.array(inherited.order[:9])}, [])
    assert first.then(second) == structure.plan({"0": order[:29]}, [])


def test_a_wide_text_encoder_is_ranked_by_it_and_pruned_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOMC_CACHE", str(tmp_path / "cache"))
    texts.saved(tmp_path, "BertForSequenceClassification", num_hidden_layers=1, intermediate_size=2048)
    texts.write_table(tmp_path / "texts.csv", ["text"], [[text] for text in texts.sentences(200, 0)])
    data = {"train": str(tmp_path / "texts.csv"), "label": "none"}
    config = load_config({"model": {"source": f"hf:{tmp_path / 'tiny'}"}, "data": data, "train": {"epochs": 0}})
    workload, timer = trials_here(config, UserObjects())[0], LatencyTimer(config.target)
    clock = Clock(3600, monotonic())
    rankings = Profiler([], clock, timer, Progress(None, clock.spent, tmp_path)).rankings(workload)
    groups, wide = workload.structure.groups, "bert.encoder.layer.0.intermediate.dense"
    predicting = {name for name, ranking in rankings["reconstruct"].items() if ranking.predicts_divergence}
    assert wide in predicting == {name for name, group in groups.items() if not group.normalised} != groups.keys()

    runner, parent = TrialRunner(replace(workload, rankings=rankings), Placement(1, 1), timer), None
    for number, width in enumerate((512, 256), 1):
        policy = Policy(layers={wide: LayerPolicy(width)})
        request = TrialRequest(number, "repaired", policy, "applied", parent=number - 1 or None, seconds=600)
        *_, report = runner.run(Assignment(request, parent, 0.0, math.inf))
        assert report.trial.error is None, report.trial.traceback
        parent = report.artifact
    assert set(parent.manifest.surgery.kept[f"{wide}.weight"][0]) == set(rankings["reconstruct"][wide].order[-256:])
