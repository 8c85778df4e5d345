import math
import random
import re
from dataclasses import replace

import pytest

from automc.core import LayerPolicy, Policy, Summary
from automc.tracking import render_report


def words(html):
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())


def test_it_tells_the_whole_story(trials, summary):
    text = words(render_report(summary, trials, trials[1].policy))
    for expected in (
        "The goal was met: the best is trial 1, 2.50× as fast as the baseline at 10% of its size",
        "Timed on: a CPU",
        "Latency 5 ms 2 ms",
        "stem 32 of 32 8 8 0% it feeds a residual sum block.conv removed block2.conv 16 of 32",
        "train.lr=0.003",
        "train.lr 75%",
        "search 1m 40s",
        "Failed trials 3",
        'automc.load("best"',
    ):
        assert expected in text


@pytest.mark.parametrize("status", ["running", "interrupted", "failed", "met", "unmet"])
def test_it_renders_before_there_is_a_result(status, trials, summary):
    assert "no model to show" in render_report(Summary(status=status), [], None)
    early = replace(summary, status=status, best=None, front=(), reason="Raise the time.")
    assert "Raise the time." in render_report(early, trials[:1], None)


def test_users_text_stays_text_and_nothing_is_fetched(trials, summary):
    bad = '"><script>x</script>'
    summary = replace(summary, name=bad, metric=bad, goal=bad, reason=bad, warnings=(bad,), left_whole={bad: bad})
    html = render_report(summary, trials, Policy(1, {bad: LayerPolicy(1)}, (bad,), {bad: bad}))
    assert "&lt;script&gt;" in html
    assert not re.search(r"<script|<b>|src=|href=|url\(|https?:", html)


@pytest.mark.parametrize("seed", range(10))
def test_every_dot_is_inside_its_plot(seed, trials, summary):
    rng = random.Random(seed)
    scale = 10.0 ** rng.randrange(-9, 9)
    for number in range(4, rng.randrange(4, 40)):
        value = rng.choice([rng.gauss(0, scale), scale, math.nan, -math.inf])
        metrics = replace(trials[1].metrics, score=value, latency_ms=rng.random() * scale)
        trials.append(replace(trials[1], number=number, reward=value, metrics=metrics))
    html = render_report(summary, trials, None)
    assert html.count('<circle class="best"') == 4
    for x, y in re.findall(r'cx="(.*?)" cy="(.*?)"', html):
        assert 56 <= float(x) <= 396 and 12 <= float(y) <= 216
