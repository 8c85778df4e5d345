"""The values that every other package exchanges."""

from automc.core._artifact import GGUF, ONNX, OPSET, SLICE_END, Artifact, Checkpoint, ExportSpec, Manifest, PruningPlan
from automc.core._custom_task import CustomTask
from automc.core._decoder_layout import FINAL_NORM, HEAD, TABLE, DecoderLayout, block_name, block_of, renumbered
from automc.core._environment import QUIET_ENVIRONMENT, silence_telemetry
from automc.core._errors import AutomcError, InputError, first_line
from automc.core._ggml_types import F16, GGML_TYPES, GgmlType
from automc.core._inspection import Inspection, LayerFacts, OtherLayer
from automc.core._json import from_json, to_json
from automc.core._kernel import Kernel, KernelTime
from automc.core._metrics import Cost, Metrics, Verdict
from automc.core._mistakes import ClassChange, Mistake, Mistakes
from automc.core._model_file import ModelFile
from automc.core._normalisation import Normalisation, NormalisationStep, PlainLayer
from automc.core._policy import FLOAT16, FLOAT_BITS, INT8, LayerPolicy, Policy, Scheme, has_model_args
from automc.core._quantization import Calibration, Int8Format
from automc.core._request import ApplyRequest, UserObjects
from automc.core._space import SPACE_VERSION, Choice, Range, Space
from automc.core._structure import Block, Feature, Group, Layer, Structure, narrowing
from automc.core._summary import ChoiceEffect, Entry, MlflowRun, Summary, TrialCounts
from automc.core._task_registry import AGREEMENT, LANGUAGE_MODEL, TASKS, TaskEntry
from automc.core._tokens import Tokens
from automc.core._trial import LEAST_DIVERGENCE, Fidelity, Forecast, Origin, Point, Trial

__all__ = [
    "AGREEMENT",
    "F16",
    "FINAL_NORM",
    "FLOAT16",
    "FLOAT_BITS",
    "GGML_TYPES",
    "GGUF",
    "HEAD",
    "INT8",
    "LANGUAGE_MODEL",
    "LEAST_DIVERGENCE",
    "ONNX",
    "OPSET",
    "QUIET_ENVIRONMENT",
    "SLICE_END",
    "SPACE_VERSION",
    "TABLE",
    "TASKS",
    "ApplyRequest",
    "Artifact",
    "AutomcError",
    "Block",
    "Calibration",
    "Checkpoint",
    "Choice",
    "ChoiceEffect",
    "ClassChange",
    "Cost",
    "CustomTask",
    "DecoderLayout",
    "Entry",
    "ExportSpec",
    "Feature",
    "Fidelity",
    "Forecast",
    "GgmlType",
    "Group",
    "InputError",
    "Inspection",
    "Int8Format",
    "Kernel",
    "KernelTime",
    "Layer",
    "LayerFacts",
    "LayerPolicy",
    "Manifest",
    "Metrics",
    "Mistake",
    "Mistakes",
    "MlflowRun",
    "ModelFile",
    "Normalisation",
    "NormalisationStep",
    "Origin",
    "OtherLayer",
    "PlainLayer",
    "Point",
    "Policy",
    "PruningPlan",
    "Range",
    "Scheme",
    "Space",
    "Structure",
    "Summary",
    "TaskEntry",
    "Tokens",
    "Trial",
    "TrialCounts",
    "UserObjects",
    "Verdict",
    "block_name",
    "block_of",
    "first_line",
    "from_json",
    "has_model_args",
    "narrowing",
    "renumbered",
    "silence_telemetry",
    "to_json",
]

# `import automc` gets here before any library that automc uses is imported.
silence_telemetry()
