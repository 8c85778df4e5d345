"""The words and figures that the terminal, the report and MLflow share."""

import math
from collections.abc import Mapping, Sequence

from automc.core import Entry, Summary, TrialCounts

_LONGEST_LINE = 300
_NO_FIGURE = "–"
_OUTCOMES = {
    "running": ("The search is running", "so far the best is"),
    "interrupted": ("The search was interrupted", "so far the best is"),
    "failed": ("The search failed", "until then the best was"),
    "met": ("The goal was met", "the best is"),
    "unmet": ("The goal was not met", "the nearest miss is"),
}


def verdict(summary: Summary) -> str:
    state, lead = _OUTCOMES[summary.status]
    best, baseline = summary.best, summary.baseline
    if not best or not baseline:
        return f"{state}, with no model to show."
    scored = f"{summary.metric or 'score'} {score(best.score)}"
    direction = "" if summary.higher_is_better else " (lower is better)"
    if best.trial == baseline.trial:
        return f"{state}: {lead} the untouched model, with {scored}{direction}."
    return (
        f"{state}: {lead} trial {best.trial}, {best.speedup:.2f}× as fast as the baseline at "
        f"{_share(best.size_bytes / baseline.size_bytes)} its size, "
        f"with {scored} against {score(baseline.score)}{direction}."
    )


def losses(summary: Summary) -> str:
    """What the best model loses against the baseline. Empty unless it is a compressed one."""
    best, baseline = summary.best, summary.baseline
    if not best or not baseline or best.trial == baseline.trial:
        return ""
    text = f"It {_change(best.score, baseline.score, summary)} on validation"
    if best.test_score is None or baseline.test_score is None:
        return f"{text}, and was not scored on a test set."
    return f"{text}, and {_change(best.test_score, baseline.test_score, summary)} on test."


def reference_name(summary: Summary) -> str:
    """What a user would get without a search."""
    return f"llama.cpp's own {summary.preset}" if summary.preset else "plain int8"


def against_int8(summary: Summary) -> str:
    """What the search bought over plain int8, or over llama.cpp's preset. Empty where there is none."""
    best, int8, baseline = summary.best, summary.int8, summary.baseline
    if not best or not int8 or not baseline:
        return ""
    name = reference_name(summary)
    if best.trial == int8.trial:
        return f"It is {name}." if summary.preset else "It is plain int8 of the whole model."
    return (
        f"It is {best.speedup / int8.speedup:.2f}× as fast as {name}, at "
        f"{_share(best.size_bytes / int8.size_bytes)} its size. "
        f"{summary.preset or 'Plain int8'} {_change(int8.score, baseline.score, summary)} on validation."
    )


def outcome(summary: Summary) -> list[str]:
    """The result, in up to three sentences."""
    return [text for text in (verdict(summary), losses(summary), against_int8(summary)) if text]


def drop(value: float, baseline: float, summary: Summary) -> float:
    """The score that is lost against the baseline's. A gain is negative."""
    return baseline - value if summary.higher_is_better else value - baseline


def points(amount: float, summary: Summary) -> str:
    """A difference of scores, with its unit."""
    if summary.out_of_100:
        return f"{amount:.2f} points"
    return f"{amount:.3g} in {summary.metric or 'score'}"


def _change(value: float, baseline: float, summary: Summary) -> str:
    lost = drop(value, baseline, summary)
    if lost == 0:
        return "loses nothing"
    return f"{'loses' if lost > 0 else 'gains'} {points(abs(lost), summary)}"


def standard_error(entry: Entry, summary: Summary) -> float | None:
    """A model's standard error. Earlier releases measured only the baseline's."""
    if summary.baseline and entry.trial == summary.baseline.trial:
        return entry.standard_error or summary.standard_error
    return entry.standard_error


def _entries(summary: Summary) -> list[Entry]:
    return [entry for entry in (summary.baseline, summary.int8, summary.best, *summary.front) if entry]


def figures(entry: Entry, summary: Summary) -> dict[str, str]:
    """A kept model's figures, by their headings."""
    metric, baseline = summary.metric or "score", summary.baseline
    validation, speedup = score(entry.score), f"{entry.speedup:.2f}×"
    if error := standard_error(entry, summary):
        validation += f" ± {score(error, like=entry.score)}"
    low, high = entry.speedup_range or (0, 0)
    if low < high:
        speedup += f" ({low:.2f}–{high:.2f})"
    lost = lost_on_test = _NO_FIGURE
    if baseline and baseline.trial != entry.trial:
        lost = score(drop(entry.score, baseline.score, summary), like=baseline.score)
        if entry.test_score is not None and baseline.test_score is not None:
            lost_on_test = score(drop(entry.test_score, baseline.test_score, summary), like=baseline.score)
    others = {
        f"Validation {name}": score(entry.other_scores[name]) if name in entry.other_scores else _NO_FIGURE
        for model in _entries(summary)
        for name in model.other_scores
        if name != metric
    }
    prompt = {}
    if baseline and baseline.prompt_tokens_per_second:
        speed = entry.prompt_tokens_per_second
        prompt["Prompt tokens a second"] = f"{speed:,.0f}" if speed else _NO_FIGURE
    return {
        f"Validation {metric}": validation,
        **others,
        f"Test {metric}": _NO_FIGURE if entry.test_score is None else score(entry.test_score),
        "Lost on validation": lost,
        "Lost on test": lost_on_test,
        "Latency": latency(entry.latency_ms),
        **prompt,
        "MACs": count(entry.macs),
        "Parameters": count(entry.params),
        "Size": size(entry.size_bytes),
        "Speed-up": speedup,
    }


def comparison(summary: Summary) -> list[list[str]]:
    """The baseline, plain int8 and the best, as rows, of which the first is the header. Empty without a baseline."""
    if not summary.baseline:
        return []
    entries = {"Baseline": summary.baseline, summary.preset or "int8": summary.int8, "Best": summary.best}
    columns = {name: figures(entry, summary) for name, entry in entries.items() if entry}
    rows = [[heading, *(column[heading] for column in columns.values())] for heading in columns["Baseline"]]
    return [["", *columns], *(row for row in rows if set(row[1:]) != {_NO_FIGURE})]


def conditions(summary: Summary) -> list[str]:
    """How to read the figures."""
    lines, noise = [], []
    if summary.hardware:
        lines.append(f"Timed on: {summary.hardware}")
    if summary.cpu_fallback is not None:
        lines.append(f"Fell back to the CPU: {summary.cpu_fallback:.1%} of the best model's nodes")
    if summary.timed:
        lines.append(f"Latency of: {summary.timed}")
    entries = _entries(summary)
    if any(standard_error(entry, summary) for entry in entries):
        noise.append("± is the validation score's standard error.")
    if any(entry.speedup_range for entry in entries):
        noise.append("Brackets hold the speed-up's 95% interval.")
    if noise:
        lines.append(" ".join(noise))
    return lines


def by_reason(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    """Turns each name's reason into each reason's names."""
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(name)
    return names


def first_few(names: Sequence[str], most: int = 3) -> str:
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


def score(value: float, like: float | None = None) -> str:
    """Four significant digits, as a score may be on any scale; or as many decimals as `like` gets."""
    scale = abs(like or value) or 100
    if not 1e-4 <= scale < 1e9:
        return f"{value:.4g}"
    return f"{value:z,.{max(0, 4 - math.ceil(math.log10(scale)))}f}"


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


def count(value: float) -> str:
    return _scaled(value, ("", "k", "M", "G", "T"))


def size(value: float) -> str:
    return _scaled(value, ("B", "kB", "MB", "GB"))


def latency(value: float) -> str:
    return _scaled(value, ("ms", "s"))


def _scaled(value: float, units: Sequence[str]) -> str:
    """Three significant digits. Each unit is a thousand of the one before."""
    value, power = float(f"{value:.3g}"), 0
    while abs(value) >= 1000 and power + 1 < len(units):
        value, power = value / 1000, power + 1
    return f"{value:g} {units[power]}".rstrip()


def printable(text: str) -> str:
    """Users' text, without the control characters that would steer a terminal."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


def one_line(text: str) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "…"
