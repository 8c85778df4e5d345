"""The compression methods, each in one file, and their registry."""

from automc.policies.methods._method import CompressionMethod, MethodContext, Probe
from automc.policies.methods._registry import (
    METHODS,
    build_space,
    caveats,
    check_settings,
    hooks_for_training,
    infer_sensitivities,
    measure_probe,
    probes_of,
    replay,
    with_settings,
)
from automc.policies.methods._sensitivity import Sensitivities, SensitivityMeter, softened_divergence

__all__ = [
    "METHODS",
    "CompressionMethod",
    "MethodContext",
    "Probe",
    "Sensitivities",
    "SensitivityMeter",
    "build_space",
    "caveats",
    "check_settings",
    "hooks_for_training",
    "infer_sensitivities",
    "measure_probe",
    "probes_of",
    "replay",
    "softened_divergence",
    "with_settings",
]
