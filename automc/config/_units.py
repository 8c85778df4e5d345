"""Parses and formats durations, sizes and limits that are written with units."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?"
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_MILLISECONDS: dict[str, int | Decimal] = {"us": Decimal("0.001"), "μs": Decimal("0.001"), "ms": 1, "s": 1000}
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_COUNTS = {"k": 10**3, "m": 10**6, "g": 10**9}

LIMIT_UNITS: dict[str, tuple[Mapping[str, int | Decimal], str]] = {
    "latency": (_MILLISECONDS, "2ms"),
    "macs": (_COUNTS, "40M"),
    "flops": (_COUNTS, "80M"),
    "params": (_COUNTS, "250k"),
    "size": (_BYTES, "200kB"),
}


@dataclass(frozen=True)
class Limit:
    """A bound on one cost: an amount, or a share of the baseline's."""

    amount: float
    """Milliseconds, bytes or a count; a fraction of the baseline's when `relative`."""
    relative: bool = False


def parse_seconds(value: object) -> float:
    text = str(value).casefold().strip()
    parts = re.findall(rf"{_NUMBER}\s*[a-z]+\s*", text[:100])
    amounts = [_amount(part, _SECONDS) for part in parts] if "".join(parts) == text else [_amount(text, {})]
    if not 0 < sum(amounts) < math.inf:
        raise ValueError(f"expected a time above zero, such as 90s, 20m or 1h30m, got {value!r}")
    return sum(amounts)


def parse_bytes(value: object) -> int:
    amount = _amount(str(value).casefold().strip(), _BYTES)
    if not 1000 <= amount < math.inf:
        raise ValueError(f"expected a size from 1kB, such as 200MB or 4GB, got {value!r}")
    return int(amount)


def parse_limit(cost: str, value: object) -> Limit:
    units, example = LIMIT_UNITS[cost]
    text = str(value).casefold().strip()
    limit = Limit(_amount(text, {**units, "%": Decimal("0.01")}), relative=text.endswith("%"))
    # Half a byte or half a parameter is a share that lacks its percent sign.
    if not 0 < limit.amount < math.inf or (cost != "latency" and not limit.relative and limit.amount < 1):
        raise ValueError(f"expected an amount such as {example}, or a share of the baseline such as 50%, got {value!r}")
    return limit


def format_limit(cost: str, limit: Limit) -> str | float:
    amount = Decimal(repr(limit.amount))
    if limit.relative:
        return f"{(amount * 100).normalize():f}%"
    if cost == "latency":
        return f"{amount.normalize():f}ms"
    return int(amount) if amount == int(amount) else limit.amount


def _amount(text: str, units: Mapping[str, int | Decimal]) -> float:
    """NaN for what is not a number with one of these units, or with none. Decimal keeps 1.1kB at exactly 1100."""
    match = re.fullmatch(rf"({_NUMBER})\s*([^\d\s]*)\s*", text) if len(text) <= 100 else None
    if not match or (match[2] and match[2] not in units):
        return math.nan
    return float(Decimal(match[1]) * units.get(match[2], 1))
