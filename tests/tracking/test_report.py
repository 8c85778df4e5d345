import json
import math
import random
import re
import sys
from dataclasses import replace
from html import unescape

import onnx
import pytest

from automc.config import GoalConfig
from automc.core import (
    Artifact,
    ChoiceEffect,
    ClassChange,
    Forecast,
    LayerPolicy,
    Manifest,
    Mistake,
    Mistakes,
    ModelFile,
    Policy,
    Summary,
)
from automc.store import RunFolder
from automc.tracking import render_report, write_report


def words(html):
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())


def test_it_tells_the_whole_story(trials, summary):
    text = words(render_report(summary, trials, trials[1].policy))
    for expected in (
        "The goal was met: the best is trial 1, 2.50× as fast as the baseline at 10% of its size",
        "Timed on: a CPU",
        "Latency 5 ms 2 ms",
        "stem 32 of 32 8 8 Stays whole: it feeds a residual sum. block.conv removed block2.conv 16 of 32",
        "train.lr=0.003",
        "train.lr 75%",
        "search 1m 40s",
        "Failed trials 3",
        'automc.load("best"',
    ):
        assert expected in text


def test_each_layer_has_its_reason_and_the_new_mistakes_are_listed(trials, summary):
    effects = (
        ChoiceEffect(("block.conv",), "removing block", True, "latency_ms", 0.25, 0.0123),
        ChoiceEffect(("block2.conv",), "narrowing to 8 channels", False, "size_bytes", 4000, 0.5),
    )
    mistakes = Mistakes(1000, 12, 4, (ClassChange("cat", 50, 45, 40),), (Mistake(17, "cat", "dog"),))
    summary = replace(summary, effects=effects, mistakes=mistakes, left_float={"lstm": "it has no int8 kernel"})
    text = words(render_report(summary, trials, trials[1].policy))
    for expected in (
        "block.conv removed Removing block saves 0.25 ms, at sensitivity 0.012.",
        "16 of 32 8 8 Narrowing to 8 channels would save 4 kB, at sensitivity 0.5.",
        "whole stem it feeds a residual sum float lstm it has no int8 kernel",
        "Of 1,000 validation examples, the best model gets 12 wrong that the baseline gets right, and 4 right",
        "cat 50 45 40 10.0",
        "17 cat dog",
    ):
        assert expected in text


@pytest.mark.parametrize(
    ("cost", "name", "expected", "measured"),
    [("latency_ms", "Speed-up", "4.00×", "2.50×"), ("size_bytes", "Size", "855 kB", "342 kB")],
)
def test_forecasts_stand_beside_their_outcomes(cost, name, expected, measured, trials, summary):
    assert "Forecast against outcome" not in render_report(summary, trials, None)
    for at, score in ((1, 93.0), (3, 50.0)):
        trials[at] = replace(trials[at], forecast=Forecast(score, cost, 0.25))
    text = words(render_report(summary, trials, None))
    assert "The fine-tune lost 0.50 points more than was forecast" in text
    assert f"{name} forecast {name} measured trial 1, long (best) 0.30 0.80 {expected} {measured}" in text

    trials.append(replace(trials[1], number=4, forecast=Forecast(91.0, cost, 0.25)))
    assert "off by 1.00 points on average. Of 2 fine-tunes, 1 lost more" in render_report(summary, trials, None)


def test_the_legend_has_only_the_marks_that_are_drawn(trials, summary):
    marks = ("an estimate, from", "misses the goal", "limit", "one standard error")
    plain = words(render_report(summary, trials[:2], None))
    trials.append(replace(trials[1], number=4, met=False))
    full = words(render_report(replace(summary, standard_error=0.3), trials, None, goal=GoalConfig()))
    assert [(mark in plain, mark in full) for mark in marks] == [(False, True)] * 4


@pytest.mark.parametrize(
    ("count", "best_at", "other_score", "expected"),
    [
        (3, 10.0, 80.0, "Probably. The search scored only 4 trials"),
        (12, 10.0, 92.0, "Probably. Trial 13, at 2.50× the baseline&#39;s speed, misses the goal by 0.30 points"),
        (12, 90.0, 80.0, "Possibly. The result still improved"),
        (12, 10.0, 80.0, "Probably not much"),
    ],
)
def test_it_says_whether_more_time_would_help(count, best_at, other_score, expected, trials, summary):
    def trial(number, score, reward, **changes):
        metrics = replace(trials[1].metrics, score=score)
        return replace(trials[1], number=number, metrics=metrics, reward=reward, met=score > 92.3, **changes)

    # The long fine-tune won back 1.5 points, and the goal allows no score under 92.3.
    best = trial(1, 92.5, 2.5, parent=2, started=best_at)
    others = [trial(number, 91.0, 2.5, fidelity="short") for number in range(2, count + 1)]
    log = [trials[0], best, *others, trial(count + 1, other_score, 3.0, fidelity="short")]
    assert expected in render_report(summary, log, None, goal=GoalConfig())


@pytest.mark.parametrize("status", ["running", "interrupted", "failed", "met", "unmet"])
def test_it_renders_before_there_is_a_result(status, trials, summary):
    assert "no model to show" in render_report(Summary(status=status), [], None)
    early = replace(summary, status=status, best=None, front=(), reason="Raise the time.")
    assert "Raise the time." in render_report(early, trials[:1], None)


def test_users_text_stays_text_and_nothing_is_fetched(trials, summary):
    bad = '"><script>x</script>'
    summary = replace(summary, name=bad, metric=bad, goal=bad, reason=bad, warnings=(bad,), left_whole={bad: bad})
    mistakes = Mistakes(9, 1, 0, (ClassChange(bad, 2, 2, 1),), (Mistake(0, bad, bad),))
    effects = (ChoiceEffect((bad,), bad, True, "macs", 1, 1),)
    summary = replace(summary, left_float={bad: bad}, mistakes=mistakes, effects=effects)
    html = render_report(summary, trials, Policy(1, {bad: LayerPolicy(1)}, (bad,), {bad: bad}), bad, bad)
    assert "&lt;script&gt;" in html
    assert not re.search(r"<script|<b>out|src=|href=|url\(|https?:", html)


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


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_the_trials_left_out_are_the_bad_ones(higher_is_better, trials, summary):
    for number, score in enumerate([92.0, 92.1, 92.2, 92.3, 5.0, 500.0], start=4):
        trials.append(replace(trials[1], number=number, metrics=replace(trials[1].metrics, score=score)))
    html = render_report(replace(summary, higher_is_better=higher_is_better), trials, None)
    assert ("trial 9: 500.0" in html) == higher_is_better != ("trial 8: 5.000" in html)
    assert ("accuracy (lower is better)" in html) != higher_is_better


def test_a_latency_from_other_hardware_is_not_plotted(trials, summary):
    trials[2] = replace(trials[2], hardware="another CPU")
    latency, macs, size, _ = render_report(summary, trials, None).split("<figure>")[1:]
    assert "trial 2" not in latency and "1 timed on other hardware" in latency
    assert "trial 2" in macs and "trial 2" in size


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("inputs", [["float32[2, 3]", ["int64[2, 1]"]], {"ids": "int64[2, 1]", "x": "float32[2, 3]"}])
def test_its_code_runs_the_file(runtime, inputs, trials, summary, tmp_path, monkeypatch):
    # Importing OpenVINO otherwise sends a usage report.
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    pytest.importorskip(runtime)
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        net (float[N, 3] x, int64[N, 1] ids) => (float[N, 3] y) { z = Cast<to=1>(ids) e = Exp(z) y = Add(x, e) }""")
    folder = RunFolder(tmp_path)
    folder.keep(
        "1", Artifact(ModelFile(model.SerializeToString()), ModelFile(b"weights"), Policy(), Manifest(inputs=inputs))
    )
    folder.set_best("1")
    folder.write_text("config.yaml", f"target: {{runtime: {runtime}}}")
    code = unescape(re.search(r'<pre id="code">(.*?)</pre>', write_report(folder, summary).read_text(), re.S)[1])
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert runtime in names and names["outputs"][0].tolist() == [[1, 1, 1]] * 2


@pytest.mark.parametrize(
    ("architecture", "labels", "loader"),
    [
        ("BertModel", 0, "SentenceTransformer("),
        ("BertForSequenceClassification", 1, "CrossEncoder("),
        ("BertForSequenceClassification", 2, "ORTModelForSequenceClassification."),
        ("x(); BertForQuestionAnswering", 2, "ORTModelForQuestionAnswering."),
    ],
)
def test_a_hub_models_code_uses_its_own_library(architecture, labels, loader, summary, tmp_path):
    config = {"architectures": [architecture], "id2label": dict.fromkeys(range(labels), "a"), "hidden_size": 8}
    extras = {"hf/onnx/model.onnx": ModelFile(b"onnx"), "hf/config.json": ModelFile(json.dumps(config).encode())}
    folder = RunFolder(tmp_path)
    folder.keep("1", Artifact(ModelFile(b"onnx"), ModelFile(b"weights"), Policy(), Manifest(), extras))
    folder.set_best("1")
    code = unescape(re.search(r'<pre id="code">(.*?)</pre>', write_report(folder, summary).read_text(), re.S)[1])
    compile(code, "report", "exec")
    assert f"model = {loader}" in code and "Bert" not in code
