"""One trial of a language model: assemble the file from matrices that are quantized already, train, time and score."""

from collections.abc import Iterator
from dataclasses import replace
from time import monotonic, time

import safetensors.torch
from torch import Tensor

from automc.core import Checkpoint, Metrics, ModelFile, Trial
from automc.engine.planning import Placement
from automc.engine.trial._runner import Assignment, ReportingRunner, TrialReport
from automc.engine.trial.language._fine_tune import ScaleTuner
from automc.engine.trial.language._workload import LanguageWorkload
from automc.runtimes import LatencyTimer, timed_tokens
from automc.search_spaces import types_of

_TIMING_SECONDS = {"repaired": 0.3, "long": 1.5}


class LanguageTrialRunner(ReportingRunner):
    """Runs the trials of a model that is written as GGUF."""

    def __init__(self, workload: LanguageWorkload, placement: Placement, timer: LatencyTimer) -> None:
        super().__init__(workload.baseline.hardware)
        self._workload, self._placement, self._timer = workload, placement, timer
        self._file: ModelFile | None = None
        """The last trial's, which must last until its report has been sent."""

    def _steps(self, assignment: Assignment, trial: Trial) -> Iterator[TrialReport]:
        workload, request, types = self._workload, assignment.request, types_of(trial.policy)
        deadline, fetch = monotonic() + min(request.seconds, assignment.cutoff - time()), workload.tensors(types)
        if trial.fidelity == "long":
            inherited = self._inherited(assignment)
            tensors = {
                name: inherited[name] if name in inherited else fetch(name) for name in workload.format.names(types)
            }
            tuner = ScaleTuner(workload, self._placement, tensors, types)
            for step in tuner.run(request, deadline):
                throughput = step.examples / step.seconds / self._placement.cores
                trial = replace(
                    trial, examples=request.examples + step.examples, throughput=throughput, losses=step.losses
                )
                checkpoint = None
                if step.weights:
                    checkpoint = Checkpoint(
                        trial, workload.manifest, step.weights, step.progress, deadline - monotonic()
                    )
                yield TrialReport(trial, checkpoint=checkpoint)
            fetch = tuner.tensors().__getitem__
            del tuner
        self._file = file = workload.format.write(types, fetch)
        trial = measured(trial, workload, file, self._timer, self._placement.threads)
        yield TrialReport(trial, workload.artifact(file, trial.policy), final=True)

    def _inherited(self, assignment: Assignment) -> dict[str, Tensor]:
        """What has been trained already: a checkpoint's tensors, or those of the parent's that keep their type."""
        start, workload, types = assignment.start, self._workload, types_of(assignment.request.policy)
        if start is None:
            return {}
        if assignment.request.checkpoint:
            return safetensors.torch.load(start.weights.read())
        stored = workload.format.read(start.file, workload.space.removed(types_of(start.policy)))
        return {name: fetch() for name, kind, fetch in stored if kind == types.get(name.removesuffix(".weight"))}


def measured(trial: Trial, workload: LanguageWorkload, file: ModelFile, timer: LatencyTimer, threads: int) -> Trial:
    """The trial with its file's costs and scores, all by llama.cpp."""
    (timing,) = timer.in_turn([(file, timed_tokens())], _TIMING_SECONDS[trial.fidelity])
    scores, metric, layout = workload.scores(file, threads), workload.task.metric, workload.space.layout
    removed = workload.space.removed(trial.policy.layers)
    return replace(
        trial,
        status="completed",
        metrics=Metrics(
            scores.values[metric], timing.ms, layout.macs(removed), layout.params(removed), file.size_bytes
        ),
        divergence=scores.values["kl"],
        other_scores={name: value for name, value in scores.values.items() if name != metric},
        standard_error=scores.standard_errors.get(metric),
        hardware=workload.baseline.hardware,
        baseline_latency_ms=workload.baseline.metrics.latency_ms,
    )
