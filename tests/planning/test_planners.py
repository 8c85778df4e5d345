import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import pytest

from automc.core import Origin, to_json
from automc.engine.planning import FineTunePlanner, FixedPolicyPlanner, Placement
from automc.engine.planning._surrogate import Candidate, Surrogate
from automc.surrogates import CostModel
from tests.planning.lifelike import FAMILIES, LifelikeModel
from tests.planning.simulator import SIZE, MadeUpModel, Simulation

RANDOM = {"search": {"time": "5m", "controller": "random"}}


def rounds_of(simulation):
    return [trial for trial in simulation.history.attempts if trial.fidelity == "long"]


def share_of_the_optimum(simulation):
    optimum = simulation.model.best_speedup(2, simulation.cores * simulation.clock.phases()["finish"])
    return simulation.true_speedup(simulation.history.best) / optimum


@pytest.mark.parametrize("resolution", [False, True])
def test_a_search_comes_near_the_optimum_within_its_goal_and_its_time(resolution):
    searches = [Simulation(MadeUpModel(seed, resolution=resolution), RANDOM, seed).search() for seed in range(4)]
    for search in searches:
        assert search.history.drop(search.history.best) <= 2
        assert 0.9 * 300 < search.clock.spent() < 300
        assert search.history.best.speedup > search.history.int8.speedup
    assert fmean(map(share_of_the_optimum, searches)) > 0.7


def test_cuts_and_settings_are_each_tried_alone_so_that_neither_hides_the_others_harm():
    search = Simulation(MadeUpModel(0, resolution=True, hides_cuts=True), RANDOM).search()
    settings_alone, *cuts_alone = search.requests[:3]
    assert settings_alone.point["resolution"] < 224 and not settings_alone.policy.removed_blocks
    assert all(each.point["resolution"] == 224 and each.policy.removed_blocks for each in cuts_alone)

    surrogate = Surrogate(search.model.profile(), SIZE, search.history)
    untrained = [trial for trial in search.history.attempts if trial.fidelity == "repaired"]
    mixed = [trial for trial in untrained if trial.point["resolution"] < 224 and trial.policy.removed_blocks]
    assert fmean(surrogate.divergence(trial.point) / trial.divergence for trial in mixed) > 1.3


def test_a_forecast_counts_on_no_more_steps_than_a_fine_tune_may_take():
    model = MadeUpModel(0)
    history, cut = Simulation(model, RANDOM).start().history, Candidate(model.space.plain_int8() | {"block0.kept": 0})
    free, bound = (Surrogate(model.profile(), size, history) for size in (SIZE, replace(SIZE, most_examples=640)))
    assert bound.score(cut, 100) == bound.score(cut, 1000) < free.score(cut, 100) < free.score(cut, 1000)


def test_with_few_bits_a_forecast_expects_less_of_long_training_and_of_a_parent():
    model = MadeUpModel(0)
    search = Simulation(model, RANDOM).start()
    choices = (replace(each, options=(2, 8, 32)) if each.kind == "bits" else each for each in model.space.choices)
    profile = replace(model.profile(), space=replace(model.space, choices=tuple(choices)))
    surrogate = Surrogate(profile, SIZE, search.history)

    def shares_left(bits):
        """Of the loss after a short fine-tune: by a long one, and by one as short that starts from the parent."""
        cut = model.space.unpruned() | {each.name: bits for each in model.space.formats} | {"block1.kept": 0}
        parent = replace(search.history.int8, point=cut, examples=100_000, divergence=0.0, metrics=model.baseline)
        fresh, child = (Candidate(cut | {"block0.kept": 0}, each) for each in (None, parent))
        plans = (fresh, 100), (fresh, 1000), (child, 100)
        short, long, inherited = (search.history.goal.drop(surrogate.score(*plan)) for plan in plans)
        return long / short, inherited / short

    for usual, with_few_bits in zip(shares_left(8), shares_left(2), strict=True):
        assert usual + 0.03 < with_few_bits < 1


def test_each_fine_tune_keeps_a_forecast_that_is_near_its_outcome():
    search = Simulation(MadeUpModel(0), RANDOM, noise=0.0).search()
    assert all(bool(trial.forecast) == bool(trial.examples) for trial in search.history.attempts)
    last = rounds_of(search)[-1]
    assert last.forecast.score == pytest.approx(last.metrics.score, abs=0.3)
    assert 1 / last.forecast.share == pytest.approx(last.speedup, rel=0.03)


def test_a_slow_start_still_leaves_several_trials_to_explore():
    search = Simulation(MadeUpModel(0), {"search": {"time": "2m", "controller": "random"}}).start()
    search.clock.enter("search")
    search.now += 31
    assert search.budget.exploring_seconds_left() < 0
    assert sum(request.fidelity == "repaired" for request in search.search().requests) >= 6


def test_a_probe_that_plain_int8_contradicts_keeps_no_layer_in_float():
    model = MadeUpModel(0, resolution=True)
    model.measured_sensitivities["stem.bits"][8] = 0.5
    search = Simulation(model, RANDOM).search()
    assert search.history.best.point["stem.bits"] == 8


def test_the_default_controller_is_asked_after_the_solver_and_no_policy_is_tried_twice():
    search = Simulation(MadeUpModel(0), {"search": {"time": "5m", "trials": 24}}).search()
    origins = [request.origin for request in search.requests]
    assert (origins[0], origins[-1], "auto" in origins) == (Origin.SOLVER, Origin.FINISH, True)
    untrained = [to_json(trial.policy) for trial in search.history.attempts if trial.fidelity == "repaired"]
    assert len(set(untrained)) == len(untrained)
    assert len(search.history.attempts) <= 24


@pytest.mark.parametrize("seed", range(3))
def test_failed_trials_cost_only_themselves(seed):
    search = Simulation(MadeUpModel(seed), RANDOM, seed, failure_rate=0.25).search()
    assert any(trial.error for trial in search.history.attempts)
    assert search.history.best.met and search.history.best.speedup >= search.history.int8.speedup
    assert search.clock.spent() < 300


def test_a_search_in_which_everything_fails_gives_up_early_with_int8():
    search = Simulation(MadeUpModel(0), RANDOM, failure_rate=1).search()
    assert (search.history.best.origin, len(search.requests) <= 6) == (Origin.INT8, True)


@pytest.mark.parametrize("seed", range(6))
def test_a_round_that_misses_the_goal_is_followed_by_a_safer_one(seed):
    """Training goes far worse than every earlier trial has promised."""
    model = MadeUpModel(seed)
    search = Simulation(model, {"search": {"time": "10m"}}, seed).start()
    model.fragility = 6
    search.run(FineTunePlanner(model.profile(), search.budget, Placement(1, 2), {}), Placement(1, 2))
    rounds = rounds_of(search)
    assert (len(rounds), rounds[0].met) == (3, False)
    for missed, following in pairwise(rounds):
        if not missed.met:
            assert model.divergence(following.point) <= model.divergence(missed.point)
    assert search.history.best.met


def test_a_policy_that_keeps_missing_is_given_up_whatever_its_forecast(monkeypatch):
    monkeypatch.setattr(Surrogate, "score", lambda self, *_: self._goal.baseline.score)
    model = MadeUpModel(0)
    search = Simulation(model, {"search": {"time": "10m"}}).start()
    model.fragility = 6
    search.run(FineTunePlanner(model.profile(), search.budget, Placement(1, 2), {}), Placement(1, 2))
    first, second, third = rounds_of(search)
    assert not second.met and first.point == second.point != third.point


@pytest.mark.parametrize("seed", range(3))
def test_no_round_is_spent_on_what_costs_more_than_one_that_met_the_goal(seed):
    """After the first round, training goes so badly that only a far larger model would be safe."""
    model = MadeUpModel(seed)
    search = Simulation(model, {"goal": {"minimize": "macs", "max_drop": 2}, "search": {"time": "40m"}}, seed).start()
    model.fragility = 0.3
    planner = FineTunePlanner(model.profile(), search.budget, Placement(1, 2), {})
    planner.tell = lambda trial, tell=planner.tell: (setattr(model, "fragility", 6), tell(trial))
    search.run(planner, Placement(1, 2))
    first, *later = rounds_of(search)
    assert first.met
    assert not later[0].met
    assert max(model.costs(each.point, "macs") for each in later) <= model.costs(first.point, "macs")


def test_a_long_search_has_more_rounds_and_can_go_back_to_its_best_model():
    search = Simulation(MadeUpModel(0), {"search": {"time": "40m"}}).search()
    rounds = sorted(rounds_of(search), key=lambda trial: trial.examples)
    assert len(rounds) == 5
    search.history.best, search.history.front = rounds[0], rounds
    planner = FineTunePlanner(search.model.profile(), search.budget, Placement(1, 2), {})
    assert planner._parents() == [*rounds[-2:], rounds[0]]


def test_nothing_slower_than_int8_wins_where_int8_meets_the_goal():
    search = Simulation(MadeUpModel(0), {"goal": {"max_drop": 0.5}}).start()
    # Its divergence says that so good a score is chance, which would count against any other trial.
    int8 = replace(search.history.int8, divergence=0.2, metrics=replace(search.history.int8.metrics, score=91.6))
    search.history.add([int8])
    assert search.history.best.number == int8.number
    search.history.add([replace(int8, origin=Origin.SOLVER)])
    assert search.history.best.origin == Origin.BASELINE


def test_an_impossible_goal_keeps_the_nearest_miss():
    goal = {"goal": {"maximize": "score", "limits": {"macs": "1%"}}, "train": {"epochs": 0}}
    search = Simulation(MadeUpModel(0), goal | {"search": {"trials": 8, "controller": "random"}}).search()
    assert not search.history.best.met
    assert len(search.history.best.policy.removed_blocks) == 6


@pytest.mark.parametrize("killed_at", [15, 120, 250])
def test_a_killed_search_resumes_with_every_trial_and_its_checkpoint(killed_at):
    first = Simulation(MadeUpModel(1), RANDOM, killed_at=killed_at).search()
    finished, checkpoint = dict(first.history.trials), first.history.checkpoint
    second = first.resumed().search()
    assert all(second.history.trials[number] == trial for number, trial in finished.items())
    assert not finished.keys() & {request.number for request in second.requests}
    assert (checkpoint is not None) == (killed_at > 100)
    if checkpoint:
        assert (second.requests[0].number, second.requests[0].checkpoint) == (checkpoint.trial.number, checkpoint)
    assert second.clock.spent() < 300
    assert share_of_the_optimum(second) > 0.6


def test_more_time_extends_a_finished_search_from_its_trained_models():
    first = Simulation(MadeUpModel(2), RANDOM, noise=0).search()
    second = first.resumed(search={"time": "30m", "controller": "random"}).search()
    assert second.history.best.speedup >= first.history.best.speedup
    assert max(trial.examples for trial in rounds_of(second)) > 3 * max(trial.examples for trial in rounds_of(first))


def test_apply_trains_for_the_epochs_that_are_still_owed():
    model = MadeUpModel(0)
    search, here = Simulation(model, {"train": {"epochs": 9}, "search": {"time": "1m"}}), Placement(1, 2)
    search.start(with_int8=False)
    policy = model.space.policy({"block0.kept": 0})
    search.run(FixedPolicyPlanner(search.budget, here, policy), here)
    (first,) = rounds_of(search)
    longer = search.resumed(search={"time": "1h"})
    request = FixedPolicyPlanner(longer.budget, here, policy).ask()
    assert (search.requests[0].epochs, request.parent) == (9, first.number)
    assert request.epochs == pytest.approx(9 - first.examples / SIZE.train_examples)


def test_planning_loads_neither_torch_nor_ray():
    code = "import sys, automc.engine.planning; print(sorted({'torch', 'ray', 'onnx'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_after_a_miss_the_resolution_goes_back_up_and_the_training_is_kept():
    model = MadeUpModel(0, blocks=0, resolution=True)
    search = Simulation(model, {"search": {"time": "10m"}}, noise=0).start()
    model.fragility = 4
    search.run(FineTunePlanner(model.profile(), search.budget, Placement(1, 2), {}), Placement(1, 2))
    first, second, *_ = rounds_of(search)
    assert (first.met, second.parent, len(rounds_of(search))) == (False, first.number, 4)
    assert first.point["resolution"] < second.point["resolution"] < 224
    assert search.history.best.examples > 0


@pytest.mark.parametrize("cores", [2, 8])
def test_a_second_short_fine_tune_waits_for_the_result_of_the_first(cores):
    search = Simulation(LifelikeModel(FAMILIES["mlp"], 0), RANDOM, cores=cores).search()
    first, second, *_ = sorted(
        (each for each in search.history.attempts if each.fidelity == "short"), key=lambda each: each.started
    )
    assert second.started >= first.started + first.seconds - 1e-6


@pytest.mark.parametrize("seed", range(4))
def test_a_controller_begins_with_every_trial_that_the_solver_alone_would_make(seed):
    def tried(controller):
        goal = {"maximize": "score", "limits": {"macs": "50%"}}
        settings = {"goal": goal, "search": {"time": "10m", "controller": controller}}
        search = Simulation(LifelikeModel(FAMILIES["cnn"], seed), settings, seed, cores=1).search()
        return [each.point for each in search.history.attempts if each.fidelity == "repaired"]

    alone = tried("solver")
    assert tried("tpe")[: len(alone)] == alone


def test_the_solver_alone_makes_its_proposals_and_leaves_the_rest_of_the_time_to_training():
    alone, searched = (
        Simulation(MadeUpModel(0), {"search": {"time": "5m", "controller": name}}).search()
        for name in ("solver", "random")
    )
    assert {request.origin for request in alone.requests} == {Origin.SOLVER, Origin.FINISH}
    assert alone.clock.phases()["finish"] > searched.clock.phases()["finish"]
    assert alone.history.best.met


def test_fine_tunes_that_lose_more_than_their_divergence_foretells_make_forecasts_warier():
    search = Simulation(MadeUpModel(0, resolution=True), RANDOM).search()
    history, profile, rounds = search.history, search.model.profile(), rounds_of(search)

    def forecast_over_the_curve(factor):
        """With the rounds' drops that many times the curve's, and the curve itself held as it was."""
        for trial in rounds:
            score = history.goal.score_after(factor * history.expected_drop(trial.divergence))
            history.trials[trial.number] = replace(trial, metrics=replace(trial.metrics, score=score))
        return history.goal.drop(Surrogate(profile, SIZE, history).score(Candidate(rounds[0].point), 100))

    usual = forecast_over_the_curve(1.0)
    assert forecast_over_the_curve(0.5) == pytest.approx(usual)
    assert 1.3 * usual < forecast_over_the_curve(2.0) < 2 * usual


def test_a_round_that_missed_by_more_than_expected_lowers_the_forecast_of_its_like():
    model = MadeUpModel(0)
    search = Simulation(model, RANDOM, noise=0.0).search()
    history, (*_, lucky, missed) = search.history, rounds_of(search)
    mild = model.space.plain_int8() | {
        min(model.space.widths, key=lambda each: model.sensitivities[each.name][0]).name: 0
    }

    def forecasts(luck):
        """The two rounds' errors cancel, so the curve stays about where it was."""
        for trial, points in ((lucky, -luck), (missed, luck)):
            score = history.goal.score_after(history.expected_drop(trial.divergence) + points)
            history.trials[trial.number] = replace(trial, metrics=replace(trial.metrics, score=score), met=points <= 0)
        surrogate = Surrogate(model.profile(), SIZE, history)
        return [surrogate.score(Candidate(point), 100) for point in (missed.point, mild)]

    (same, milder), (same_after, milder_after) = forecasts(0.0), forecasts(1.0)
    assert same - same_after == pytest.approx(0.5, abs=0.05)
    assert milder - milder_after < 0.2


def test_no_long_shot_is_chosen_before_a_round_has_met_the_goal():
    model = MadeUpModel(0)
    # Without its blocks the model takes next to no time, so the last cut is worth more than all the others.
    model.milliseconds["stem"] = 0.002
    model.baseline = replace(model.baseline, latency_ms=model.latency({}))
    model.costs = CostModel(model.space, model.baseline, model.table)
    history = Simulation(model, RANDOM).start().history
    surrogate = Surrogate(model.profile(), SIZE, history)
    candidates = list(map(Candidate, surrogate.points()))
    for core_seconds in (30, 100, 300, 1000):
        chosen = surrogate.choose(candidates, core_seconds, history.best)
        assert chosen.point != history.best.point
        assert history.goal.drop(surrogate.score(chosen, core_seconds)) <= 2
