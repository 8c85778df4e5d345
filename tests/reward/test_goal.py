import random
from dataclasses import replace

import pytest

from automc.config import load_config
from automc.core import AutomcError, Metrics
from automc.reward import Goal, choose_front, explain_miss

BASELINE = Metrics(92.05, 4.0, 1000, 500, 2000)


def goal(custom=None, **written):
    return Goal(load_config({"goal": written}).goal, BASELINE, custom)


@pytest.mark.parametrize(
    ("reward", "costs"),
    [
        (lambda new, old: new.score - new.latency_ms / old.latency_ms, ("latency_ms",)),
        (lambda new, old: new.score - (new.size_bytes if new.macs < old.macs / 2 else 1e6), ("macs", "size_bytes")),
        (lambda new, old: new.score, ("latency_ms", "macs", "params", "size_bytes")),
    ],
)
def test_the_costs_that_a_custom_reward_depends_on_are_found(reward, costs):
    assert Goal(load_config({}).goal.with_custom_reward(), BASELINE, reward).costs == costs


def test_a_drop_of_exactly_the_allowance_is_met():
    assert goal(max_drop=2.0).judge(replace(BASELINE, score=90.05)).met
    assert not goal(max_drop=2.0).judge(replace(BASELINE, score=90.0)).met


@pytest.mark.parametrize(
    ("limits", "field", "largest"),
    [
        ({"macs": "50%"}, "macs", 500),
        ({"flops": "50%"}, "macs", 500),
        ({"flops": 600}, "macs", 300),
        ({"size": "1kB"}, "size_bytes", 1000),
        ({"latency": "2ms"}, "latency_ms", 2),
    ],
)
def test_a_limit_holds_up_to_its_amount(limits, field, largest):
    limited, over = goal(limits=limits), replace(BASELINE, **{field: largest + 1})
    assert limited.judge(replace(BASELINE, **{field: largest})).met
    assert not limited.judge(over).met
    assert f"goal.limits.{next(iter(limits))}" in explain_miss(limited, over)


def test_meeting_the_goal_outranks_any_reward_and_a_near_miss_outranks_a_far_one():
    ranks = [
        goal(max_drop=1).judge(Metrics(score, ms, 1, 1, 1)).rank for score, ms in [(80, 0.1), (91, 1), (92, 4), (92, 3)]
    ]
    assert ranks == sorted(ranks)


@pytest.mark.parametrize("reward", [lambda a, b: 1 / 0, lambda a, b: float("nan"), lambda a, b: None])
def test_a_broken_reward_is_named(reward):
    with pytest.raises(AutomcError, match="reward function"):
        goal(reward).judge(BASELINE)


@pytest.mark.parametrize("seed", range(30))
def test_the_front_is_the_undominated_models_thinned_around_the_best(seed):
    draw = random.Random(seed)
    models = {number: Metrics(draw.random(), draw.random(), 1, 1, 1) for number in range(40)}
    beaten = lambda one: any(o.score > one.score and o.latency_ms < one.latency_ms for o in models.values())  # noqa: E731
    whole = sorted((number for number in models if not beaten(models[number])), key=lambda n: models[n].latency_ms)
    best = draw.choice(whole)
    assert choose_front(models, "latency_ms", best, 40) == whole
    thinned = choose_front(models, "latency_ms", best, 3)
    assert {whole[0], best, whole[-1]} <= set(thinned) <= set(whole)
    assert len(thinned) == min(3, len(whole))
