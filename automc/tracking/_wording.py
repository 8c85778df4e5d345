"""The words and figures that the terminal and the report share."""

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
    score = f"{summary.metric or 'score'} {best.score:.2f}"
    if best.trial == baseline.trial:
        return f"{outcome}: {lead} the untouched model, with {score}."
    return (
        f"{outcome}: {lead} trial {best.trial}, {best.speedup:.2f}× as fast as the baseline at "
        f"{best.size_bytes / baseline.size_bytes:.0%} of its size, with {score} against {baseline.score:.2f}."
    )


def figures(entry: Entry, metric: str) -> dict[str, str]:
    """A kept model's figures, by their headings."""
    return {
        f"Validation {metric or 'score'}": f"{entry.score:.2f}",
        f"Test {metric or 'score'}": "–" if entry.test_score is None else f"{entry.test_score:.2f}",
        "Latency": latency(entry.latency_ms),
        "MACs": count(entry.macs),
        "Parameters": count(entry.params),
        "Size": size(entry.size_bytes),
        "Speed-up": f"{entry.speedup:.2f}×",
    }


def comparison(summary: Summary) -> list[list[str]]:
    """The baseline beside the best, as rows, of which the first is the header. Empty before there is a baseline."""
    entries = {"Baseline": summary.baseline, "Best": summary.best}
    columns = {name: figures(entry, summary.metric) for name, entry in entries.items() if entry}
    if "Baseline" not in columns:
        return []
    rows = [[heading, *(column[heading] for column in columns.values())] for heading in columns["Baseline"]]
    return [["", *columns], *rows]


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
