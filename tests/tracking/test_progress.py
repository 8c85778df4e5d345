import io
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import pytest

from automc.core import Inspection, OtherLayer, Summary
from automc.store import RunFolder
from automc.tracking import Progress, print_inspection


def test_without_a_terminal_each_event_is_a_plain_line(capsys, trials, summary):
    log = io.StringIO()
    with Progress(600, lambda: 125, Path("run")) as progress, redirect_stderr(log), redirect_stdout(log):
        progress.phase("Searching")
        progress.warn("[red]few rows")
        for trial in trials:
            progress.trial(trial, summary)
    out, err = capsys.readouterr()
    phase, warning, _, best, estimate, failed = err.splitlines()
    assert (phase, warning) == ("[7m 55s left] Searching", "Warning: [red]few rows")
    assert "trial 1 (long) accuracy 92.50, 2 ms, 342 kB, 2.50× | 2 completed, 1 stopped, 1 failed | best" in best
    assert "88.00 (estimate)" in estimate
    assert "[bold]" in failed and "memory[/x]" in failed
    assert "\x1b" not in err and not out and not log.getvalue()


def test_on_a_terminal_the_clock_ticks_by_itself(capsys, monkeypatch, trials, summary):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    spent, shown = [0], ""
    with Progress(60, lambda: spent[0], Path("run")) as progress:
        progress.phase("Searching")
        progress.trial(trials[3], summary)
        spent[0], deadline = 18, time.monotonic() + 10
        while "Searching | 42s left" not in shown:
            assert time.monotonic() < deadline
            time.sleep(0.05)
            shown += capsys.readouterr().err
    assert "[bold]" in shown and "best: trial 1" in shown and "left]" not in shown


def test_a_long_phase_is_repeated_with_its_step(capsys, monkeypatch):
    monkeypatch.setattr("automc.tracking.terminal._progress._HEARTBEAT_SECONDS", 0.05)
    shown, deadline = "", time.monotonic() + 10
    with Progress(60, lambda: 0, Path("run")) as progress:
        progress.phase("Ranking")
        progress.step(3, 20)
        while shown.count("[1m 00s left] Ranking, 3 of 20 ...") < 2:
            assert time.monotonic() < deadline
            shown += capsys.readouterr().err
        progress.phase("Searching")
    assert capsys.readouterr().err.rpartition("left] ")[2] in ("Searching\n", "Searching ...\n")


def test_close_works_alone(capsys, summary, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RunFolder(Path("run")).write_text("report.html", "")
    Progress(0, lambda: 0, Path("run")).close(replace(summary, status="unmet", reason="Relax [max_drop]."))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].startswith("The goal was not met: the nearest miss is trial 1, 2.50× as fast")
    assert {"Test accuracy 93.40 –", "MACs 125 M 60 M", "Size 3.42 MB 342 kB", "Relax [max_drop]."} <= set(lines)
    assert lines[-2:] == ["Model: run/best/model.onnx", "Report: run/report.html"]


@pytest.mark.parametrize(
    ("score", "error", "shown"),
    [(92.5, 0.59, "92.50 ± 0.59"), (0.0031, 0.00012, "0.003100 ± 0.000120"), (1250.4, 31.2, "1,250 ± 31"),
     (-2.5, None, "-2.500"), (100.0, None, "100.00"), (0.0, None, "0.00"), (3e-7, None, "3e-07")],
)  # fmt: skip
def test_the_closing_table_shows_any_scale_with_its_noise(score, error, shown, capsys, summary):
    best = replace(summary.best, score=score, speedup_range=(2.41, 2.58), standard_error=error)
    summary = replace(summary, best=best, standard_error=7.0, higher_is_better=False, timed="1 thread, no NMS")
    Progress(0, lambda: 0, Path("run")).close(summary)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].endswith("(lower is better).")
    assert next(line for line in lines if line.startswith("Validation")).endswith(f" {shown}")
    assert {"Speed-up 1.00× 2.50× (2.41–2.58)", "Timed on: a CPU", "Latency of: 1 thread, no NMS"} <= set(lines)


def test_the_result_stands_beside_plain_int8_and_says_what_stayed_float(capsys, summary):
    int8 = replace(summary.best, trial=4, score=93.2, test_score=93.5, speedup=2.0, size_bytes=855_000)
    int8 = replace(int8, other_scores={"neighbours": 91.2})
    summary = replace(summary, int8=int8, left_float={f"rnn.{n}": "it has no int8 kernel" for n in range(5)})
    Progress(0, lambda: 0, Path("run")).close(summary)
    assert {
        "It loses 0.80 points on validation, and was not scored on a test set.",
        "It is 1.25× as fast as plain int8, at 40% of its size. Plain int8 loses 0.10 points on validation.",
        "Baseline int8 Best",
        "Validation neighbours – 91.20 –",
        "Speed-up 1.00× 2.00× 2.50×",
        "Lost on test – -0.10 –",
        "Stays float: rnn.0, rnn.1, rnn.2 and 2 more (it has no int8 kernel)",
        "Stays whole: stem (it feeds a residual sum)",
    } <= {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}


def test_the_closing_table_has_no_rows_for_a_test_set_that_there_is_not(capsys, summary):
    summary = replace(summary, baseline=replace(summary.baseline, test_score=None))
    Progress(0, lambda: 0, Path("run")).close(summary)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line.startswith(("Test", "Lost"))] == ["Lost on validation – 0.80"]


def test_inspect_lists_tables_and_all_that_stays_float(capsys, summary):
    table = OtherLayer("words", "Embedding", 30_000, 384, 11_520_000, (8, 32), "it is a table")
    floats = {f"layer.{n}.matmul": "it has no weights" for n in range(2)}
    print_inspection(Inspection("spearman", "a CPU", summary.baseline, (), {}, (), (table,), floats))
    assert {
        "words (Embedding) 384 – 11.5 M – – stays whole: it is a table",
        "Weight bits: 8, 32",
        "Stays float: layer.0.matmul, layer.1.matmul (it has no weights)",
    } <= {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}


def test_close_needs_no_model(capsys):
    Progress(0, lambda: 0, Path("run")).close(Summary(status="interrupted"))
    assert capsys.readouterr().out.startswith("The search was interrupted, with no model to show.")
