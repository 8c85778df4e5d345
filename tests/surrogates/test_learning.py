"""What a search takes from the user's earlier ones."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from automc.store import LearnedCache
from automc.surrogates import Drop, Evidence, FineTune, RecoveryModel, ScoreDropModel, SearchPriors
from automc.surrogates._gaussian import Likelihood
from tests.surrogates.laws import recovered, search_of

NEW = Evidence("net", 1000, 1000, labelled=True)


def forecasts(earlier):
    priors = SearchPriors.of(NEW, earlier)
    after = RecoveryModel.fit([], priors.recovery)(FineTune(0.3, 40_000))
    return np.log([after, ScoreDropModel.fit([], priors.drop)(0.2)])


@pytest.fixture
def learned(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOMC_CACHE", str(tmp_path))
    monkeypatch.delenv("AUTOMC_LEARN")
    return LearnedCache()


def test_the_marginal_likelihood_is_that_of_the_joint_gaussian():
    draw = np.random.default_rng(0)
    rows, values, mean, root = (draw.normal(size=shape) for shape in [(6, 3), 6, 3, (3, 3)])
    expected = multivariate_normal(rows @ mean, np.eye(6) + rows @ root @ root.T @ rows.T).logpdf(values)
    found = Likelihood.of_regression(rows, values).marginal(root @ root.T).log_at(mean)
    assert found - 3 * math.log(2 * math.pi) == pytest.approx(expected)


def test_the_same_model_counts_strongly_and_another_weakly():
    own = search_of("net", random.Random(0), log_scale=0.4, rate=0.2, drop_scale=60)
    true, usual = np.log([recovered(0.3, 40_000, 0.4, 0.2), 60 * 0.2**1.15]), forecasts([])
    same, other = ((forecasts([each]) - usual) / (true - usual) for each in (own, replace(own, model="other")))
    assert (same > 0.65).all() and (same < 1).all()
    assert (other > 0.05).all() and (other < 0.25).all()
    # However often it was searched, another model is one model.
    assert ((forecasts([replace(own, model="other")] * 20) - usual) / (true - usual) < 0.25).all()


def test_a_search_can_still_overrule_many_earlier_ones():
    draw = random.Random(0)
    priors = SearchPriors.of(NEW, [search_of("net", draw, log_scale=0.4) for _ in range(20)])
    fitted = RecoveryModel.fit(search_of("net", draw).fine_tunes, priors.recovery)
    assert fitted(FineTune(0.3, 40_000)) == pytest.approx(recovered(0.3, 40_000, -0.1, 0.3), rel=0.1)


def test_unlike_and_unusable_searches_count_for_nothing():
    other = search_of("other", random.Random(0), log_scale=0.4, drop_scale=60)
    ignored = [
        replace(other, params=10**7),
        replace(other, labelled=False, fine_tunes=()),
        replace(other, drops=(Drop(0.1, math.nan, 0.1),)),
        replace(other, drops=(Drop(0.1, 0.0, 0.0),)),
        replace(other, fine_tunes=((FineTune(0.1, 0), 0.1),)),
    ]
    assert forecasts(ignored) == pytest.approx(forecasts([]))


def test_searches_side_by_side_all_arrive_and_a_damaged_file_is_passed_over(learned, tmp_path):
    searches = {f"id{at}": search_of(f"net{at}", random.Random(at)) for at in range(8)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(learned.write, searches, searches.values()))
    next(tmp_path.glob("learned/*/id0.json")).write_text('{"model": ')
    assert set(learned.read(Evidence, without="id1")) == set(list(searches.values())[2:])


def test_learning_can_be_turned_off(learned, monkeypatch):
    learned.write("first", NEW)
    monkeypatch.setenv("AUTOMC_LEARN", "0")
    LearnedCache().write("second", NEW)
    assert LearnedCache().read(Evidence, without="") == []
    assert learned.read(Evidence, without="") == [NEW]


def test_an_unwritable_cache_is_no_error(learned, tmp_path):
    (tmp_path / "learned").touch()
    learned.write("first", NEW)
    assert learned.read(Evidence, without="") == []
