"""The words and figures that the terminal and the report share."""

import math
from collections.abc import Callable

from automc.core import Entry, Summary, TrialCounts

_LONGEST_LINE = 300
_OUTCOMES = {
    "running": ("The search is running", "so far the best is"),
    "interrupted": ("The search was interrupted", "so far the best is"),
    "failed": ("The search failed", "until then the best was"),
    "met": ("The goal was met", "the best is"),
    "unmet": ("The goal was not met", "the nearest miss is"),
}


def verdict(summary: Summary) -> str:
    outcome, lead = _OUTCOMES[summary.status]
    best, baseline = summary.best, summary.baseline
    if not best or not baseline:
        return f"{outcome}, with no model to show."
    scored = f"{summary.metric or 'score'} {score(best.score)}"
    direction = "" if summary.higher_is_better else " (lower is better)"
    if best.trial == baseline.trial:
        return f"{outcome}: {lead} the untouched model, with {scored}{direction}."
    return (
        f"{outcome}: {lead} trial {best.trial}, {best.speedup:.2f}× as fast as the baseline at "
        f"{_share(best.size_bytes / baseline.size_bytes)} its size, "
        f"with {scored} against {score(baseline.score)}{direction}."
    )


def figures(entry: Entry, summary: Summary) -> dict[str, str]:
    """A kept model's figures, by their headings."""
    metric, error = summary.metric or "score", summary.standard_error
    low, high = entry.speedup_range or (0, 0)
    return {
        f"Validation {metric}": score(entry.score) + (f" ± {score(error, like=entry.score)}" if error else ""),
        f"Test {metric}": "–" if entry.test_score is None else score(entry.test_score),
        "Latency": latency(entry.latency_ms),
        "MACs": count(entry.macs),
        "Parameters": count(entry.params),
        "Size": size(entry.size_bytes),
        "Speed-up": f"{entry.speedup:.2f}×" + (f" ({low:.2f}–{high:.2f})" if low < high else ""),
    }


def comparison(summary: Summary) -> list[list[str]]:
    """The baseline beside the best, as rows, of which the first is the header. Empty before there is a baseline."""
    entries = {"Baseline": summary.baseline, "Best": summary.best}
    columns = {name: figures(entry, summary) for name, entry in entries.items() if entry}
    if "Baseline" not in columns:
        return []
    rows = [[heading, *(column[heading] for column in columns.values())] for heading in columns["Baseline"]]
    return [["", *columns], *rows]


def conditions(summary: Summary) -> list[str]:
    """How to read the figures."""
    noise = ["± is the validation score's standard error."] if summary.standard_error else []
    if any(entry and entry.speedup_range for entry in (summary.best, *summary.front)):
        noise.append("Brackets hold the speed-up's 95% interval.")
    lines = [summary.hardware and f"Timed on: {summary.hardware}", summary.timed and f"Latency of: {summary.timed}"]
    return list(filter(None, [*lines, " ".join(noise)]))


def score(value: float, like: float | None = None) -> str:
    """Four significant digits, as a score may be on any scale; or as many decimals as `like` gets."""
    scale = abs(like or value) or 100
    if not 1e-4 <= scale < 1e9:
        return f"{value:.4g}"
    return f"{value:,.{max(0, 4 - math.ceil(math.log10(scale)))}f}"


def _share(value: float) -> str:
    if value >= 2:
        return f"{value:.1f}×"
    return f"{value:.0%} of" if value >= 0.095 else f"{100 * value:.2g}% of"


def counts(trials: TrialCounts) -> str:
    return f"{trials.completed} completed, {trials.stopped} stopped, {trials.failed} failed"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(max(seconds, 0)), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def _scaled(*units: str) -> Callable[[float], str]:
    def render(value: float) -> str:
        rounded = float(f"{value:.3g}")
        power = sum(abs(rounded) >= 1000**power for power in range(1, len(units)))
        return f"{rounded / 1000**power:g} {units[power]}".rstrip()

    return render


count = _scaled("", "k", "M", "G", "T")
size = _scaled("B", "kB", "MB", "GB")
latency = _scaled("ms", "s")


def printable(text: str) -> str:
    """Users' text, without the control characters that would steer a terminal."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


def one_line(text: str) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "…"
