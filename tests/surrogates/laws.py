"""Searches of made-up models whose laws are known."""

import math

from automc.surrogates import Drop, Evidence, FineTune


def recovered(divergence, examples, log_scale, rate):
    return math.exp(log_scale) * divergence**0.95 * (1 + examples / 2000) ** -rate


def search_of(model, draw, log_scale=-0.1, rate=0.3, drop_scale=14.0, params=1000, labelled=True):
    fine_tunes = []
    for examples in (4000, 20_000, 40_000, 60_000):
        before = draw.uniform(0.1, 0.6)
        after = recovered(before, examples, log_scale, rate) * draw.lognormvariate(0, 0.03)
        fine_tunes.append((FineTune(before, examples), after))
    drops = [Drop(each, drop_scale * each**1.15 + draw.gauss(0, 0.1), 0.2) for each in (0.02, 0.5, 0.3, 0.2, 0.1)]
    return Evidence(model, params, 1000, labelled, tuple(fine_tunes), tuple(drops))
