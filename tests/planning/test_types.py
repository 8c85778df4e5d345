"""The solver of a language model's types, on random sensitivities."""

import random
from itertools import product

import pytest

from automc.config import GoalConfig, SpaceConfig
from automc.core import GGML_TYPES, TABLE, DecoderLayout, Metrics, Origin, Trial
from automc.engine.planning import TrialHistory, TypeProfile, TypeSurrogate
from automc.reward import Goal
from automc.search_spaces import TypeSpace

TYPES = "Q4_0", "Q5_0", "Q8_0"
RATES = {"Q4_0": 1e-6, "Q5_0": 3e-6, "Q8_0": 2e-6}


def problem(seed, removal=10.0, **goal):
    chooser = random.Random(seed)
    names = [TABLE, *(f"model.layers.{block}.{role}" for block in range(2) for role in "abc")]
    shapes = {f"{name}.weight": (32 * chooser.randint(1, 9), 96) for name in names}
    layout = DecoderLayout(2, 1, 1, 96, 1e-5, (), 1.0, shapes)
    space = TypeSpace.of(layout, SpaceConfig())
    heights = {name: chooser.uniform(0.3, 3) for name in names}
    sensitivities = {name: {each: heights[name] / 4 ** GGML_TYPES[each].bits for each in TYPES} for name in names}
    baseline = Metrics(0.0, 1.0, layout.macs(), layout.params(), 2 * layout.params() + 1000)
    profile = TypeProfile(
        space, sensitivities, {"model.layers.0": 9.0, "model.layers.1": removal}, RATES, baseline, "kl"
    )
    every = [dict(zip(names, each, strict=True)) for each in product(TYPES, repeat=len(names))]
    return profile, TrialHistory(Goal(GoalConfig(**goal), baseline, None, False, False), "here", 0.0, False), every


@pytest.mark.parametrize("seed", range(5))
def test_the_best_within_a_size_is_nearly_that_of_brute_force(seed):
    profile, history, every = problem(seed, maximize="score", limits={"size": "38%"})
    limit, best = history.goal.limits["size"], TypeSurrogate(profile, history, trained=False).best({})
    assert profile.cost(best, "size_bytes") <= limit
    within = [each for each in every if profile.cost(each, "size_bytes") <= limit]
    assert profile.divergence(best) <= 1.05 * min(map(profile.divergence, within))


@pytest.mark.parametrize("seed", range(5))
def test_the_fastest_within_a_divergence_follows_the_times_and_not_the_sizes(seed):
    profile, history, every = problem(seed, minimize="latency", max_drop=0.02)
    best = TypeSurrogate(profile, history, trained=False).best({})
    assert profile.divergence(best) <= 0.02
    assert "Q5_0" not in best.values()
    within = [each for each in every if profile.divergence(each) <= 0.0197]
    assert profile.cost(best, "latency_ms") <= 1.02 * min(profile.cost(each, "latency_ms") for each in within)


def test_a_forecast_gives_the_loss_and_the_share_of_the_first_cost():
    profile, history, every = problem(0, minimize="size", max_drop=0.05)
    forecast = TypeSurrogate(profile, history, trained=False).forecast(every[0])
    assert (forecast.score, forecast.cost) == (pytest.approx(profile.divergence(every[0])), "size_bytes")
    assert forecast.share == pytest.approx(4.5 / 16, rel=0.05)


def test_a_block_that_matters_little_is_removed():
    profile, history, _ = problem(0, removal=0.001, minimize="size", max_drop=0.05)
    best = TypeSurrogate(profile, history, trained=False).best({})
    assert profile.space.policy(best).removed_blocks == ("model.layers.1",)


def test_a_trial_that_lost_more_than_its_forecast_makes_the_next_one_safer():
    profile, history, _ = problem(0, minimize="size", max_drop=0.02)
    first = TypeSurrogate(profile, history, trained=False).best({})
    lost = 2 * profile.divergence(first)
    facts = {"metrics": Metrics(lost, 0.5, 1, 1, 1), "divergence": lost, "hardware": "here", "baseline_latency_ms": 1.0}
    history.add([Trial(1, "completed", "repaired", profile.space.policy(first), origin=Origin.SOLVER, **facts)])
    assert 0.007 < profile.divergence(TypeSurrogate(profile, history, trained=False).best({})) <= 0.01


def test_a_shortlist_has_a_type_on_either_side_of_the_size():
    space = problem(0)[0].space
    assert space.shortlist(TABLE, 2, 4.7, for_speed=False) == ("IQ4_NL", "Q5_0")
    assert space.shortlist(TABLE, 3, 5.7, for_speed=False) == ("Q5_0", "Q5_1", "Q8_0")
    assert "Q4_0" not in space.shortlist(TABLE, 5, 4.7, for_speed=False)
    assert "Q4_0" in space.shortlist(TABLE, 4, 4.7, for_speed=True)
