"""One trial: prune and repair, fine-tune, quantize and export, score and time."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from time import monotonic, time

from torch import Tensor, nn

from automc.core import Artifact, AutomcError, Checkpoint, Metrics, Policy, PruningPlan, Scheme, Trial
from automc.data import spread_rows, take
from automc.engine.planning._requests import Placement, TrialReport, TrialRequest
from automc.engine.trial._fine_tune import FineTuner
from automc.engine.trial._workload import ModelAndData, Workload, scheme_of, shaping
from automc.graph import analyse, apply_plan, count_macs, count_params
from automc.models import save_weights
from automc.policies import Exporter, Pruner, Ranking, convert, restore
from automc.runtimes import LatencyTimer, Runner, open_file

_CALIBRATION_EXAMPLES = {"repaired": 64, "short": 128, "long": 256}
# A large model is repaired on few examples while many policies are tried, and on more once one is chosen.
_SMALL_SAMPLE, _LONG_SAMPLE = 100, 160
_TIMING_SECONDS = {"repaired": 0.25, "short": 0.5, "long": 1.0}


class TrialRunner:
    """Lives as long as its worker, so that what trials have in common is computed once."""

    def __init__(
        self,
        workload: Workload,
        placement: Placement,
        timer: LatencyTimer,
        fetch: Callable[[], Workload] | None = None,
    ) -> None:
        self._workload, self._threads, self._stopwatch = workload, placement.threads, timer
        self._config = workload.config
        self._tuner = FineTuner(workload, placement, fetch)
        self._last_pruner: tuple[str, Pruner, dict[str, Ranking]] | None = None

    def attempt(self, order: TrialRequest) -> Iterator[TrialReport]:
        """Yields wherever the trial could stop. A failure is an outcome too: raising would cost Tune its actor."""
        started = monotonic()
        try:
            for outcome in self._run(order):
                yield replace(outcome, trial=replace(outcome.trial, seconds=monotonic() - started))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"[:2000]
            yield TrialReport(
                replace(order.trial, status="failed", error=cause, seconds=monotonic() - started), final=True
            )

    def _run(self, order: TrialRequest) -> Iterator[TrialReport]:
        trial = replace(order.trial, hardware=self._workload.hardware)
        deadline = monotonic() + min(order.seconds, order.latest - time())
        subject = self._workload.variant(trial.policy.overrides)
        model, surgery = self._prune(subject, order)
        if trial.fidelity != "repaired":
            for outcome in self._fine_tune(model, surgery, replace(order, trial=trial), deadline):
                trial = outcome.trial
                if not outcome.final:
                    yield outcome
        artifact, plain = self._export(subject, model, surgery, trial)
        trial = self._time(subject, plain, artifact, trial)
        runner, size = open_file(artifact.onnx.read(), self._config.target, self._threads), self._workload.estimate_size
        if trial.fidelity == "repaired" and self._workload.task.can_estimate and len(subject.validation) > 1.5 * size:
            estimate = self._score(subject, runner, trial, spread_rows(subject.validation, size))
            yield TrialReport(estimate)
            # Repaired trials differ by less than two sets of examples do, so all keep the divergence of the same set.
            trial = replace(self._score(subject, runner, trial), divergence=estimate.divergence)
        else:
            trial = self._score(subject, runner, trial)
        yield TrialReport(trial, artifact, final=True)

    def _fine_tune(
        self, model: nn.Module, surgery: PruningPlan, order: TrialRequest, deadline: float
    ) -> Iterator[TrialReport]:
        manifest = replace(self._workload.manifest(order.trial.policy.overrides), surgery=surgery)
        for report in self._tuner.run(model, surgery, order, deadline - monotonic()):
            trial = replace(
                order.trial,
                examples=order.trial.examples + report.examples,
                throughput=report.examples / report.seconds / self._tuner.cores,
                losses=report.losses,
                scores=report.scores,
            )
            left = deadline - monotonic()
            checkpoint = Checkpoint(trial, manifest, report.weights, report.progress, left) if report.weights else None
            yield TrialReport(trial, final=report.progress == 1, can_stop=self._tuner.can_stop, checkpoint=checkpoint)

    def _prune(self, subject: ModelAndData, order: TrialRequest) -> tuple[nn.Module, PruningPlan]:
        policy, model, done = order.trial.policy, subject.model, PruningPlan()
        scheme = scheme_of(self._config.fixed(policy.overrides))
        if parent := order.parent:
            model, done = restore(model, parent), parent.manifest.surgery
            if _as_trained(parent.policy, parent.manifest.scheme) == _as_trained(policy, scheme):
                return model, done
            model, _ = convert(model)
        if self._config.space is None:
            return apply_plan(model, PruningPlan()), done
        pruner, rankings = self._pruner(replace(subject, model=model), order.trial, scheme)
        pruned = pruner.apply(policy, rankings, will_train=order.trial.fidelity != "repaired")
        return pruned.model, done.then(pruned.surgery)

    def _pruner(self, subject: ModelAndData, trial: Trial, scheme: Scheme) -> tuple[Pruner, dict[str, Ranking]]:
        workload, method = self._workload, self._config.fixed(trial.policy.overrides).methods.prune
        size = workload.sample_size
        if trial.fidelity == "long" and size < _SMALL_SAMPLE:
            size = min(_LONG_SAMPLE, len(subject.train))
        key = json.dumps([trial.parent, size, method, repr(scheme), shaping(trial.policy.overrides)])
        if self._last_pruner is None or self._last_pruner[0] != key:
            structure, sample = analyse(subject.model, subject.inputs(2)), subject.inputs(size)
            rankings = workload.rankings[method]
            if trial.parent is not None and rankings:
                rankings = subject.rank(method, structure, workload.task, workload.sample_size)
            self._last_pruner = key, Pruner(subject.model, structure, sample, scheme), rankings
        return self._last_pruner[1:]

    def _export(
        self, subject: ModelAndData, model: nn.Module, surgery: PruningPlan, trial: Trial
    ) -> tuple[Artifact, nn.Module]:
        """Also returns the model without its quantizers."""
        workload, target = self._workload, self._config.target
        exporter = Exporter(model, trial.policy, subject.timed(target.batch_size), workload.baseline.form)
        sample = subject.inputs(min(_CALIBRATION_EXAMPLES[trial.fidelity], 2 * workload.sample_size))
        ranges = exporter.calibrate(sample, self._threads)
        manifest = replace(workload.manifest(trial.policy.overrides), surgery=surgery, activation_ranges=ranges)
        file, weights = exporter.file(ranges), save_weights(model)
        artifact = workload.artifact(file, weights, trial.policy, manifest)
        return artifact, exporter.model

    def _time(self, subject: ModelAndData, model: nn.Module, artifact: Artifact, trial: Trial) -> Trial:
        workload, batch_size, seconds = self._workload, self._config.target.batch_size, _TIMING_SECONDS[trial.fidelity]
        # Other trials slow float code more than int8 code, so the int8 part of a file is measured against its like.
        share = len(trial.policy.int8) / max(len(trial.policy.layers), 1)
        references = [((workload.baseline.file, workload.subject.timed(batch_size)), seconds * (1 - share))]
        references += [((workload.int8, workload.subject.timed(batch_size)), seconds * share)] if share else []
        (baseline_ms, latency_ms), *others = self._stopwatch.beside(
            (artifact.onnx.read(), subject.timed(batch_size)), references
        )
        for int8_ms, own_ms in others:
            by_int8 = baseline_ms / workload.int8_speedup * own_ms / int8_ms
            latency_ms = latency_ms ** (1 - share) * by_int8**share
        size = artifact.extras.get("model.tflite", artifact.onnx).size_bytes
        metrics = Metrics(0.0, latency_ms, count_macs(model, subject.timed(2)), count_params(model), size)
        return replace(trial, metrics=metrics, baseline_latency_ms=baseline_ms)

    def _score(self, subject: ModelAndData, runner: Runner, trial: Trial, rows: Tensor | None = None) -> Trial:
        assert trial.metrics
        task, baseline = self._workload.task, self._workload.baseline

        def predict(inputs: object) -> list[Tensor]:
            outputs = runner.predict(inputs)
            if not all(output.isfinite().all() for output in outputs):
                raise AutomcError("The exported file's outputs hold NaN or infinity")
            return outputs

        if rows is None:
            (score, outputs), original = task.evaluate(predict, subject.validation), baseline.outputs
        else:
            # The same examples are hard for both models, so the difference is steadier than the score.
            outputs, original = subject.validation.answered_by(predict, rows), take(baseline.outputs, rows)
            targets = take(subject.validation.targets, rows)
            score = baseline.score - task.score(original, targets) + task.score(outputs, targets)
        divergence = max(float(task.divergence(outputs, original)), 0.0) if baseline.pretrained else None
        metrics = replace(trial.metrics, score=score)
        return replace(trial, status="completed", metrics=metrics, divergence=divergence, estimate=rows is not None)


def _as_trained(policy: Policy, scheme: Scheme) -> object:
    """What training sees of a policy, to which plain int8 and float are the same."""
    return {name: layer.channels for name, layer in policy.layers.items()}, scheme.coded(policy), scheme
