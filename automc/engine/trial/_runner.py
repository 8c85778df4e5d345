"""One trial: compress and refit, fine-tune, export, time and score."""

import json
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from time import monotonic, time

from torch import Tensor, nn

from automc.core import (
    Artifact,
    AutomcError,
    Checkpoint,
    Metrics,
    ModelFile,
    Policy,
    PruningPlan,
    Scheme,
    Trial,
    has_model_args,
)
from automc.data import spread_rows, take
from automc.engine.planning import Placement, TrialRequest, shaping
from automc.engine.trial._fine_tune import FineTuner
from automc.engine.trial._mistakes import find_mistakes
from automc.engine.trial._workload import ModelAndData, Workload, scheme_of
from automc.graph import analyse, apply_plan, count_macs, count_params
from automc.models import save_weights
from automc.policies import Exporter, Pruner, Ranking, bfloat16_products, convert, merge_factors, vertical_factors
from automc.policies.methods import replay, with_settings
from automc.runtimes import LatencyTimer, Runner, check_free_axes, runtime_of

CALIBRATION_EXAMPLES = {"repaired": 64, "short": 128, "long": 256}
_TIMING_SECONDS = {"repaired": 0.25, "short": 0.5, "long": 1.0}
_RANKING_SHARE = 0.15
_LONGEST_ERROR, _LONGEST_TRACEBACK = 2000, 8000


@dataclass(frozen=True)
class Assignment:
    """A request on its way to a worker."""

    request: TrialRequest
    start: Artifact | None
    """The parent's model, or the checkpoint's."""
    started: float
    """The seconds of the search's time that had been spent."""
    cutoff: float
    """The request's, by `time.time`."""


@dataclass(frozen=True)
class TrialReport:
    """A trial's result at a moment where it could stop: half trained, estimated, or fully scored."""

    trial: Trial
    artifact: Artifact | None = None
    final: bool = False
    can_stop: bool = True
    checkpoint: Checkpoint | None = None


class ReportingRunner(ABC):
    """Runs trials. It lives as long as its worker, so that what they have in common is computed once."""

    def __init__(self, hardware: str) -> None:
        self._hardware = hardware

    def run(self, assignment: Assignment) -> Iterator[TrialReport]:
        """Reports wherever the trial could stop. A failure is a report too: raising would cost Tune its actor."""
        started, trial = monotonic(), assignment.request.unfinished(assignment.started)
        try:
            for report in self._steps(assignment, replace(trial, hardware=self._hardware)):
                yield replace(report, trial=replace(report.trial, seconds=monotonic() - started))
        except Exception as error:
            yield TrialReport(failed(replace(trial, seconds=monotonic() - started), error), final=True)

    @abstractmethod
    def _steps(self, assignment: Assignment, trial: Trial) -> Iterator[TrialReport]: ...


class TrialRunner(ReportingRunner):
    """Runs the trials of a model that is exported to ONNX."""

    def __init__(
        self, workload: Workload, placement: Placement, timer: LatencyTimer, fetch: Callable[[], Workload] | None = None
    ) -> None:
        """`fetch` gives the workload on another node."""
        super().__init__(workload.baseline.hardware)
        self._workload, self._config, self._timer = workload, workload.config, timer
        self._runtime, self._threads = runtime_of(workload.config.target), placement.threads
        self._tuner = FineTuner(workload, placement, fetch)
        self._last_pruner: tuple[str, Pruner, dict[str, Ranking]] | None = None

    def _steps(self, assignment: Assignment, trial: Trial) -> Iterator[TrialReport]:
        workload, request = self._workload, assignment.request
        deadline = monotonic() + min(request.seconds, assignment.cutoff - time())
        variant = workload.variant(trial.policy.overrides)
        model, plan = self._compress(variant, assignment)
        if trial.fidelity != "repaired":
            for report in self._fine_tune(model, plan, request, trial, deadline):
                trial = report.trial
                if not report.final:
                    yield report
        artifact, plain_model = self._export(variant, model, plan, trial)
        trial = self._time(variant, plain_model, artifact, trial)

        runner, size = self._runtime.open(artifact.file, self._threads), workload.estimate_size
        check_free_axes(runner, plain_model, variant.inputs(2), workload.baseline.spec)
        if trial.fidelity == "repaired" and workload.task.can_estimate and len(variant.validation) > 1.5 * size:
            estimate = scored(trial, workload, runner, spread_rows(variant.validation, size))
            yield TrialReport(estimate)
            # Untrained trials differ by less than two sets of examples do, so all keep the divergence of the same set.
            trial = replace(scored(trial, workload, runner), divergence=estimate.divergence)
        else:
            trial = scored(trial, workload, runner)
        yield TrialReport(trial, artifact, final=True)

    def _compress(self, variant: ModelAndData, assignment: Assignment) -> tuple[nn.Module, PruningPlan]:
        """A new model with the policy applied, and all that has been cut from the original."""
        request, model, done = assignment.request, variant.model, PruningPlan()
        scheme = scheme_of(self._config.fixed(request.policy.overrides))
        if start := assignment.start:
            model, done = replay(model, start), start.manifest.surgery
            if _as_trained(start.policy, start.manifest.scheme) == _as_trained(request.policy, scheme):
                if start.policy.settings != request.policy.settings:
                    model = with_settings(model, request.policy.settings, variant.inputs(self._workload.sample_size))
                return model, done
            model, _ = convert(model, for_export=False)
        factorised = start.policy.ranks if start else {}
        trained, model = vertical_factors(model, factorised), merge_factors(model, factorised)
        if self._config.space is None:
            return apply_plan(model, PruningPlan()), done
        pruner, rankings = self._pruner(replace(variant, model=model), assignment, scheme)
        with self._refit_precision():
            pruned = pruner.apply(request.policy, rankings, will_train=request.fidelity != "repaired", trained=trained)
        return pruned.model, done.then(pruned.plan)

    def _pruner(
        self, variant: ModelAndData, assignment: Assignment, scheme: Scheme
    ) -> tuple[Pruner, dict[str, Ranking]]:
        workload, request, policy = self._workload, assignment.request, assignment.request.policy
        method = self._config.fixed(policy.overrides).methods.prune
        size = workload.refit_size(request.fidelity)
        key = json.dumps([request.parent, size, method, repr(scheme), shaping(policy.overrides), policy.settings])
        if self._last_pruner is None or self._last_pruner[0] != key:
            self._last_pruner = None
            sample, structure, rankings = variant.inputs(size), workload.structure, workload.rankings.get(method, {})
            if assignment.start is None or assignment.start.policy.settings != policy.settings:
                variant = replace(variant, model=with_settings(variant.model, policy.settings, sample))
            if assignment.start or has_model_args(policy.overrides):
                structure = analyse(variant.model, variant.inputs(2))
            if assignment.start and rankings:
                end = monotonic() + _RANKING_SHARE * request.seconds
                # These came from more examples than there is time for again.
                inherited = {
                    name: ranking.after(assignment.start.manifest.surgery, workload.structure.groups[name])
                    for name, ranking in rankings.items()
                    if ranking.predicts_divergence and name in structure.groups
                }
                rankings = variant.rank(
                    method, structure, workload.task, workload.sample_size, lambda: monotonic() > end, inherited
                )
            with self._refit_precision():
                self._last_pruner = key, Pruner(variant.model, structure, sample, scheme), rankings
        return self._last_pruner[1:]

    def _refit_precision(self) -> AbstractContextManager[None]:
        """The precision of a refit's products: bfloat16 for a wide text encoder.

        Only an encoder of tokens is sure to have no input that needs all its digits.
        """
        return bfloat16_products() if self._workload.wide_sample_size else nullcontext()

    def _fine_tune(
        self, model: nn.Module, plan: PruningPlan, request: TrialRequest, trial: Trial, deadline: float
    ) -> Iterator[TrialReport]:
        manifest = self._workload.manifest(trial.policy.overrides, surgery=plan)
        for step in self._tuner.run(model, plan, request, deadline - monotonic()):
            trained = replace(
                trial,
                examples=request.examples + step.examples,
                throughput=step.examples / step.seconds / self._tuner.cores,
                losses=step.losses,
                scores=step.scores,
            )
            checkpoint = None
            if step.weights:
                checkpoint = Checkpoint(trained, manifest, step.weights, step.progress, deadline - monotonic())
            yield TrialReport(trained, final=step.progress == 1, can_stop=self._tuner.can_stop, checkpoint=checkpoint)

    def _export(
        self, variant: ModelAndData, model: nn.Module, plan: PruningPlan, trial: Trial
    ) -> tuple[Artifact, nn.Module]:
        """Exports and quantizes a trial's model. Also returns the model without its quantizers."""
        workload = self._workload
        exporter = Exporter(model, trial.policy, variant.timed(self._config.target.batch_size), workload.baseline.spec)
        sample = variant.inputs(min(CALIBRATION_EXAMPLES[trial.fidelity], 2 * workload.sample_size))
        calibration = exporter.calibrate(sample, self._threads)
        manifest = workload.manifest(trial.policy.overrides, surgery=plan).calibrated(calibration)
        file, weights = ModelFile(exporter.file(calibration)), ModelFile(save_weights(model))
        return workload.artifact(file, weights, trial.policy, manifest), exporter.model

    def _time(self, variant: ModelAndData, model: nn.Module, artifact: Artifact, trial: Trial) -> Trial:
        workload, batch_size, seconds = self._workload, self._config.target.batch_size, _TIMING_SECONDS[trial.fidelity]
        int8, policy, batch = workload.int8, trial.policy, workload.original.timed(batch_size)
        # Other trials slow float code more than int8 code, so the int8 part of a file is measured against its like.
        share = len(policy.int8 & policy.layers.keys()) / max(len(policy.layers), 1) if int8 else 0.0
        references = [((workload.baseline.file, batch), seconds * (1 - share))]
        if int8 and share:
            references.append(((int8.file, batch), seconds * share))
        times = self._timer.beside((artifact.file, variant.timed(batch_size)), references)
        baseline_ms, latency_ms = times[0]
        if int8 and share:
            int8_ms, own_ms = times[1]
            latency_ms = latency_ms ** (1 - share) * (baseline_ms / int8.speedup * own_ms / int8_ms) ** share
        size = self._runtime.size_bytes(artifact.file)
        metrics = Metrics(0.0, latency_ms, count_macs(model, variant.timed(2)), count_params(model), size)
        return replace(trial, metrics=metrics, baseline_latency_ms=baseline_ms)


def failed(trial: Trial, error: Exception) -> Trial:
    """The record of a trial that raised."""
    return replace(
        trial,
        status="failed",
        error=f"{type(error).__name__}: {error}"[:_LONGEST_ERROR],
        traceback="".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:],
    )


def scored(trial: Trial, workload: Workload, runner: Runner, rows: Tensor | None = None) -> Trial:
    """A timed trial with its file's score and divergence. On some `rows` of the validation set, they are estimates."""
    assert trial.metrics
    task, baseline, timed = workload.task, workload.baseline, trial.metrics
    validation = workload.original.resized(trial.policy.overrides).validation

    def predict(inputs: object) -> list[Tensor]:
        outputs = runner.predict(inputs)
        if not all(output.isfinite().all() for output in outputs):
            raise AutomcError("The exported file's outputs hold NaN or infinity")
        return outputs

    if rows is None:
        (score, outputs), original = task.evaluate(predict, validation), baseline.outputs
        trial = _with_details(trial, workload, outputs, validation.targets)
    else:
        # The same examples are hard for both models, so the difference is steadier than the score.
        outputs, original = task.statistics(predict, validation, rows), take(baseline.outputs, rows)
        targets = take(validation.targets, rows)
        score = baseline.metrics.score - task.score(original, targets) + task.score(outputs, targets)
    divergence = max(float(task.divergence(outputs, original)), 0.0) if baseline.pretrained else None
    metrics = replace(timed, score=score)
    return replace(trial, status="completed", metrics=metrics, divergence=divergence, estimate=rows is not None)


def _with_details(trial: Trial, workload: Workload, outputs: list[Tensor], targets: Tensor) -> Trial:
    """The trial, with what the report shows beside a score on the whole validation set."""
    task, original, mistakes = workload.task, workload.baseline.outputs, None
    if task.predicts_one_class and targets.ndim == 1 and workload.baseline.pretrained:
        before, after = task.pseudo_labels(original), task.pseudo_labels(outputs)
        mistakes = find_mistakes(targets, before, after, workload.input_format.classes)
    return replace(
        trial,
        standard_error=task.standard_error(outputs, targets) or None,
        other_scores=task.other_scores(outputs, original, targets),
        mistakes=mistakes,
    )


def _as_trained(policy: Policy, scheme: Scheme) -> object:
    """What training sees of a policy's layers, to which plain int8 and float are the same."""
    widths = {name: layer.channels for name, layer in policy.layers.items()}
    return widths, policy.ranks, scheme.coded(policy), scheme
