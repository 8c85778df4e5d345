"""Readers, transforms and batching."""

from automc.data._boxes import CROWD, DIFFICULT
from automc.data._load import Data, load_data
from automc.data._memory import require_memory
from automc.data._nests import has_targets, take
from automc.data._split import Split, spread_rows
from automc.data._spool import DiskCache

__all__ = [
    "CROWD",
    "DIFFICULT",
    "Data",
    "DiskCache",
    "Split",
    "has_targets",
    "load_data",
    "require_memory",
    "spread_rows",
    "take",
]
