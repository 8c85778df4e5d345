"""Readers, transforms and batching."""

from automc.data._load import Data, load_data
from automc.data._split import Split, spread_rows

__all__ = ["Data", "Split", "load_data", "spread_rows"]
