"""llama.cpp's own preset as a trial: what a user would get without a search."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from automc.core import Artifact, ModelFile, Trial
from automc.engine.trial.language._runner import measured
from automc.engine.trial.language._workload import LanguageWorkload
from automc.runtimes import LatencyTimer
from automc.runtimes.gguf import preset_file


def preset_trial(
    trial: Trial,
    workload: LanguageWorkload,
    original: ModelFile,
    input_energies: Mapping[str, Tensor],
    timer: LatencyTimer,
    threads: int,
) -> tuple[Trial, Artifact]:
    """Makes, times and scores the preset that the trial's point names. Its policy is read from the file."""
    names = workload.format.names(workload.space.untouched())
    importance = {names[f"{module}.weight"]: energies for module, energies in input_energies.items()}
    file = preset_file(original, trial.point["preset"], importance, threads)
    stored = workload.format.read(file, frozenset())
    policy = workload.space.policy({name.removesuffix(".weight"): kind for name, kind, _ in stored if kind})
    return measured(replace(trial, policy=policy), workload, file, timer, threads), workload.artifact(file, policy)
