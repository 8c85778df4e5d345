"""The memory that this process may still take."""

from contextlib import suppress
from pathlib import Path

import psutil

# For cgroups v2 and v1: the controller, the files of the limit and the usage, and the prefix in `memory.stat`.
_VERSIONS = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def available_memory(root: Path = Path("/")) -> int:
    """The fewest bytes that the machine, this process's cgroup and those above it have left."""
    left = [psutil.virtual_memory().available]
    listing = root / "proc/self/cgroup"
    lines = listing.read_text().splitlines() if listing.exists() else []
    groups = {controller: Path(path.lstrip("/")) for _, controller, path in (line.split(":", 2) for line in lines)}
    for controller, limit, usage, prefix in _VERSIONS:
        own = groups.get(controller, Path())
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            # A container may see its own group as the root, and no limit is written as "max".
            with suppress(OSError, ValueError, KeyError):
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                # The usage includes cached files, which the kernel gives back.
                left.append(free + int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"]))
    return max(min(left), 0)
