"""The report and MLflow's UI, as a user sees them."""

import json
import re
import shutil
from dataclasses import replace
from urllib.parse import quote, urlsplit

import mlflow
import numpy as np
import onnx
import pytest
import requests

from automc.core import Artifact, Forecast, Manifest, ModelFile, Policy
from automc.store import RunFolder
from automc.tracking import MlflowLog, write_report
from tests.tracking.servers import automc_ui

BOX = "each => { const box = each.getBBox(); return [box.x, box.y, box.width, box.height] }"
MODEL = '<ir_version: 9, opset_import: ["": 18]> net (float[N, 3] x) => (float[N, 3] y) { y = Add(x, x) }'


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with playwright.sync_playwright() as driver:
        no_hosts = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield driver.chromium.launch(executable_path=chromium, args=[no_hosts, "--disable-quic"])


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1400, "height": 900}) as page:
        page.set_default_timeout(60_000)
        page.fetched = []
        page.on("request", lambda request: page.fetched.append(request.url))
        yield page


@pytest.fixture
def folder(tmp_path, trials):
    with (folder := RunFolder(tmp_path / "runs" / "resnet")).claim({}):
        file = onnx.parser.parse_model(MODEL).SerializeToString()
        folder.keep("1", Artifact(ModelFile(file), ModelFile(b"weights"), Policy(), Manifest(inputs="float32[1, 3]")))
        folder.set_best("1")
        for trial in trials:
            folder.append(trial)
        yield folder


def test_the_report_shows_the_front_with_its_noise(page, folder, summary):
    best = replace(summary.best, speedup_range=(2.0, 4.0), standard_error=0.4)
    name = "<img src=x>"
    summary = replace(summary, name=name, best=best, standard_error=0.3, timed="one image, on one thread")
    page.goto(write_report(folder, summary).as_uri())
    assert page.fetched == [page.url] and page.inner_text("h1") == name
    for first in (page.locator(".verdict"), page.get_by_text("one image, on one thread"), page.locator("#comparison")):
        box = first.bounding_box()
        assert box["y"] + box["height"] < 900

    def box(selector):
        return page.locator("svg").first.locator(selector).evaluate(BOX)

    # The baseline is at 5 ms and 93.3, and the best at 2 ms and 92.5, which gives the scale of each axis.
    across, upright = np.abs(np.subtract(box("circle.baseline"), box("circle.best"))[:2]) / (3, 0.8)
    assert box("path.best.across")[2] / across == pytest.approx(5 / 2.0 - 5 / 4.0, rel=0.02)
    assert box("path.best.upright")[3] / upright == pytest.approx(2 * 0.4, rel=0.02)
    assert page.locator("h2").all_inner_texts() == [
        "The Pareto front",
        "Would more time help?",
        "What was done to each layer",
        "What stays whole or float",
        "Which hyperparameters mattered",
        "Where the time went",
        "Failed trials",
        "Using the model",
    ]


def test_the_report_reads_on_a_phone_and_in_the_dark(page, folder, trials, summary):
    int8 = replace(summary.best, trial=4, score=93.2, speedup=2.0, latency_ms=2.5, path="front/trial-4")
    miss = replace(int8, trial=5, score=85.3, speedup=2.6, speedup_range=(2.55, 2.65), path="front/trial-5")
    folder.append(replace(trials[1], number=5, met=False, forecast=Forecast(92.0, "latency_ms", 0.4)))
    folder.write_text("config.yaml", "goal: {max_drop: 2}")
    long = "a_very_long_name" * 8
    summary = replace(summary, name=long, int8=int8, front=(*summary.front, miss), left_float={long: long})
    page.goto(write_report(folder, summary).as_uri())
    assert "loses 0.80 points on validation" in page.inner_text("#losses")
    assert page.inner_text(".ship").startswith("The file to ship: best/model.onnx")
    rows = [row.locator("td").all_inner_texts() for row in page.locator("#front tr").all()[1:]]
    assert [(row[0], row[1], row[4]) for row in rows] == [
        ("baseline", "met", "–"),
        ("int8", "met", "0.10"),
        ("best (trial 1)", "met", "0.80"),
        ("trial 5", "✕ missed", "8.00"),
    ]
    plot = page.locator("svg").first
    assert set(plot.locator(".name").all_text_contents()) == {"baseline", "int8", "best", "trial 5"}
    baseline, best, goal = (plot.locator(each).evaluate(BOX) for each in ("circle.baseline", "circle.best", ".goal"))
    assert (goal[1] - baseline[1] - 4) / (best[1] - baseline[1]) == pytest.approx(2 / 0.8, rel=0.03)

    for width in (390, 800, 1150):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.querySelectorAll('table')].every(t => t.scrollWidth <= t.clientWidth)")
        assert page.evaluate("[...document.querySelectorAll('.figure')].every(e => e.getClientRects().length == 1)")

    def brightness(part):
        return np.mean([int(n) for n in re.findall(r"\d+", page.evaluate(f"getComputedStyle(document.body).{part}"))])

    assert brightness("backgroundColor") > 200 > 60 > brightness("color")
    page.emulate_media(color_scheme="dark")
    assert brightness("color") > 200 > 60 > brightness("backgroundColor")


def test_a_language_models_front_needs_no_scrolling(page, folder, summary):
    facts = {"score": 17.253, "test_score": 16.914, "standard_error": 0.42, "other_scores": {"kl": 0.04512}}
    facts |= {"latency_ms": 21.3, "size_bytes": 81_900_000, "prompt_tokens_per_second": 1234.0}
    best = replace(summary.best, **facts, trial=12, speedup_range=(2.41, 2.63))
    summary = replace(
        summary,
        metric="perplexity",
        preset="Q4_K_M",
        baseline=replace(summary.baseline, **facts),
        int8=replace(best, trial=1, path="front/trial-1"),
        best=best,
        front=(best, replace(best, trial=11, path="front/trial-11")),
    )
    page.goto(write_report(folder, summary).as_uri())
    for width in (1140, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.locator("#front").evaluate("table => table.scrollWidth - table.clientWidth") == 0


def test_the_ui_compares_the_trials_of_a_moved_run(page, folder, trials, summary, tmp_path, capfd):
    fastest = replace(trials[2], policy=trials[0].policy, metrics=replace(trials[2].metrics, latency_ms=1.0))
    log = MlflowLog(None, folder.path, "net", None)
    log.start({}, [trials[1], fastest], trials[0].policy.layers)
    assert log.finish(summary, 240) is None
    folder.write_summary(replace(summary, mlflow=log.run))

    with automc_ui(shutil.copytree(folder.path, tmp_path / "moved"), "--port=0") as (link, process):
        server, experiment = re.match(r"(.*)/#/experiments/(\d+)", link).groups()
        page.goto(link)
        best = page.get_by_role("link", name="trial-1 (best)")
        best.wait_for()
        for text in ("score", "speedup", "size_bytes", "92.5", "342000", "trial-2 (estimate)"):
            box = page.locator(".ag-root").get_by_text(text, exact=True).first.bounding_box()
            assert box["x"] + box["width"] < 1400

        best.click()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("policy.json").first.click()
        with page.expect_download() as download:
            page.locator('[data-component-id*="artifactview.tsx_337"]').click()
        assert download.value.path().read_bytes() == (folder.path / "best/policy.json").read_bytes()
        page.get_by_role("link", name="net", exact=True).last.click()
        best.wait_for()

        page.goto(f"{server}/#/experiments/{experiment}/runs?orderByKey={quote('metrics.`score`')}&orderByAsc=true")
        rows = page.locator(".ag-row").get_by_role("link", name=re.compile("^trial-"))
        rows.nth(1).wait_for()
        assert [row.inner_text() for row in sorted(rows.all(), key=lambda row: row.bounding_box()["y"])] == [
            "trial-2 (estimate)",
            "trial-1 (best)",
        ]

        client = mlflow.MlflowClient(server)
        ids = [run.info.run_id for run in client.search_runs([experiment], "tags.trial LIKE '%'")]
        page.goto(
            f"{server}/#/compare-runs?runs={quote(json.dumps(ids))}&experiments={quote(json.dumps([experiment]))}"
        )
        page.locator(".parcoords .axis-title", has_text="layers.block.conv.channels").wait_for(state="attached")

        assert {urlsplit(url).hostname for url in page.fetched if url.startswith("http")} == {"127.0.0.1"}
        assert requests.get(f"{server}/ajax-api/3.0/mlflow/ui-telemetry").json()["disable_ui_telemetry"]
        rebound = requests.get(f"{server}/api/2.0/mlflow/experiments/get", headers={"Host": "other.example"})
        assert rebound.status_code == 403
        assert {each.laddr.ip for each in process.net_connections()} == {"127.0.0.1"} and not process.children(True)

        mlflow.set_tracking_uri(server)
        try:
            model = mlflow.pyfunc.load_model(client.get_run(log.run.run_id).data.tags["model_uri"])
        finally:
            mlflow.set_tracking_uri(None)
    assert "ERROR" not in capfd.readouterr().err
    assert model.predict(np.ones((2, 3), np.float32))["y"].tolist() == [[2, 2, 2]] * 2
