"""Reads, encodes, stores and batches examples. A task's `TargetFormat` says what their targets are."""

from automc.data._examples import Examples
from automc.data._holdout import validation_share
from automc.data._load import Data, load_data
from automc.data._masks import IGNORED, MaskTargets
from automc.data._nests import has_targets, take
from automc.data._split import Split, spread_rows
from automc.data._targets import ClassTargets, RawTargets, TargetFormat, ValueTargets
from automc.data._tokens import TokenSplit, with_length
from automc.data.detection._boxes import CROWD, DIFFICULT
from automc.data.detection._targets import BoxTargets
from automc.data.encode._inputs import EncodedData, InputSettings
from automc.data.encode._labels import EncodedLabels, label_names, some
from automc.data.storage._disk_cache import DiskCache, shared_file
from automc.data.storage._memory import available_memory
from automc.data.storage._store import require_memory

__all__ = [
    "CROWD",
    "DIFFICULT",
    "IGNORED",
    "BoxTargets",
    "ClassTargets",
    "Data",
    "DiskCache",
    "EncodedData",
    "EncodedLabels",
    "Examples",
    "InputSettings",
    "MaskTargets",
    "RawTargets",
    "Split",
    "TargetFormat",
    "TokenSplit",
    "ValueTargets",
    "available_memory",
    "has_targets",
    "label_names",
    "load_data",
    "require_memory",
    "shared_file",
    "some",
    "spread_rows",
    "take",
    "validation_share",
    "with_length",
]
