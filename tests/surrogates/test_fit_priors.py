"""experiments/fit_priors.py, on searches of made-up models."""

import importlib
import math
import random
from statistics import fmean, stdev

import pytest

from automc.core import from_json, to_json
from automc.store import EVIDENCE
from automc.surrogates import Evidence, FineTune, RecoveryModel, SearchPriors, _laws, priors
from automc.surrogates._laws import DROP, RECOVERY, FittedPriors
from tests.surrogates.laws import recovered, search_of


@pytest.fixture
def script(pytestconfig, monkeypatch):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "experiments")
    return importlib.import_module("fit_priors")


def test_it_finds_the_mean_and_the_spread_between_models(script):
    draw = random.Random(0)
    scales = [draw.gauss(math.log(40), 0.3) for _ in range(30)]
    models = [[search_of("", draw, draw.gauss(0.3, 0.1), 0.2, math.exp(scale))] for scale in scales]
    drop, recovery = (script.fit_prior(law, models) for law in (DROP, RECOVERY))
    assert drop.mean == pytest.approx([fmean(scales), math.log(1.15)], abs=0.08)
    assert drop.deviations[0] == pytest.approx(stdev(scales), rel=0.25)
    assert recovery.mean[:3] == pytest.approx([0.3, 0.95, 0.2], abs=0.06)
    assert recovery.deviations[0] == pytest.approx(0.1, abs=0.04)
    # None of these searches changed a setting.
    assert (recovery.mean[3], recovery.deviations[3]) == pytest.approx(priors.RECOVERY["of_settings"], abs=1e-3)


def test_a_fit_ships_only_for_the_regime_whose_error_it_lowers(script, tmp_path, monkeypatch, capsys):
    draw = random.Random(0)
    searches = [search_of(f"large{at}", draw, draw.gauss(0.3, 0.05), 0.2, params=10**7) for at in range(3)]
    searches += [search_of(f"small{at}", draw, log_scale) for at, log_scale in enumerate([-0.3, -0.1, 0.1])]
    searches.append(Evidence("starved", 1000, 1000, True, drops=searches[0].drops[:1]))
    for search in searches:
        (tmp_path / search.model).mkdir()
        (tmp_path / search.model / EVIDENCE).write_bytes(to_json(search))
    script.main([*map(str, sorted(tmp_path.iterdir())), str(tmp_path / "missing"), f"--out={tmp_path}/priors.json"])
    assert capsys.readouterr().out.count("Skipped") == 2

    fitted = from_json(FittedPriors, (tmp_path / "priors.json").read_bytes(), "")
    fits = fitted.laws["recovery"]
    assert (fits["scarce_data"].source, fits["ample_data"].source) == ("same_regime", "hand_set")
    errors = {source: own["large0"].before_any_trial for source, own in fits["scarce_data"].left_out_errors.items()}
    assert errors["same_regime"] < errors["hand_set"] / 3
    monkeypatch.setattr(_laws, "shipped_priors", lambda: fitted)
    for params, law in ((10**7, (0.3, 0.2)), (1000, (-0.1, 0.3))):
        model = RecoveryModel.fit([], SearchPriors.of(Evidence("new", params, 1000, True)).recovery)
        assert model(FineTune(0.3, 40_000)) == pytest.approx(recovered(0.3, 40_000, *law), rel=0.1)


def test_the_priors_that_ship_have_their_laws_parameters():
    laws = {law.name: law for law in (RECOVERY, DROP, _laws.AGREEMENT_DROP)}
    for name, regimes in _laws.shipped_priors().laws.items():
        assert all(list(fit.prior) == list(laws[name].hand_set) for fit in regimes.values())
