"""One trial: prune and repair, fine-tune, quantize and export, score and time."""

import json
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic, time

from torch import Tensor, nn

from automc.core import Artifact, AutomcError, Metrics, Policy, Scheme, Surgery, Trial
from automc.data import spread_rows
from automc.engine._fine_tune import FineTuner
from automc.engine._orders import Order, Outcome, Placement
from automc.engine._workload import Subject, Workload, scheme_of, shaping
from automc.graph import analyse, count_macs, count_params, operate
from automc.models import save_weights
from automc.policies import Pruner, Ranking, Shipment, bake, restore
from automc.runtimes import Session, hardware, time_beside

_CALIBRATION_EXAMPLES = {"repaired": 64, "short": 128, "long": 256}
_TIMING_SECONDS = {"repaired": 0.25, "short": 0.5, "long": 1.0}


class Bench:
    """Lives as long as its worker, so that what trials have in common is computed once."""

    def __init__(self, workload: Workload, placement: Placement) -> None:
        self._workload, self._threads = workload, placement.threads
        self._config = workload.config
        self._tuner = FineTuner(workload, placement)
        target = self._config.target
        self._references = [
            (Session(file, target.threads), workload.subject.inputs(target.batch_size))
            for file in (workload.baseline.file, workload.int8)
        ]
        self._last_pruner: tuple[str, Pruner, dict[str, Ranking]] | None = None

    def attempt(self, order: Order) -> Iterator[Outcome]:
        """Yields wherever the trial could stop. A failure is an outcome too: raising would cost Tune its actor."""
        started = monotonic()
        try:
            for outcome in self._run(order):
                yield replace(outcome, trial=replace(outcome.trial, seconds=monotonic() - started))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"[:2000]
            yield Outcome(replace(order.trial, status="failed", error=cause, seconds=monotonic() - started), final=True)

    def _run(self, order: Order) -> Iterator[Outcome]:
        trial, deadline = (
            replace(order.trial, hardware=hardware()),
            monotonic() + min(order.seconds, order.latest - time()),
        )
        subject = self._workload.variant(trial.policy.overrides)
        model, surgery = self._prune(subject, order)
        if trial.fidelity != "repaired":
            before = trial
            for report in self._tuner.run(replace(subject, model=model), surgery, order, deadline):
                trial = replace(
                    before,
                    examples=before.examples + report.examples,
                    throughput=report.examples / report.seconds / self._tuner.cores,
                    losses=report.losses,
                )
                if report.progress < 1:
                    yield Outcome(trial)
        artifact, plain = self._export(subject, model, surgery, trial)
        trial = self._time(subject, plain, artifact.onnx, trial)
        session = Session(artifact.onnx, self._threads)
        if trial.fidelity == "repaired" and len(subject.validation) > 1.5 * self._workload.estimate_size:
            rows = spread_rows(subject.validation, self._workload.estimate_size)
            estimate = self._score(subject, session, trial, rows)
            yield Outcome(estimate)
            # Repaired trials differ by less than two sets of examples do, so all keep the divergence of the same set.
            trial = replace(self._score(subject, session, trial), divergence=estimate.divergence)
        else:
            trial = self._score(subject, session, trial)
        yield Outcome(trial, artifact, final=True)

    def _prune(self, subject: Subject, order: Order) -> tuple[nn.Module, Surgery]:
        policy, model, done = order.trial.policy, subject.model, Surgery()
        scheme = scheme_of(self._config.fixed(policy.overrides))
        if parent := order.parent:
            model, done = restore(model, parent), parent.manifest.surgery
            if _as_trained(parent.policy, parent.manifest.scheme) == _as_trained(policy, scheme):
                return model, done
            model, _ = bake(model)
        if self._config.space is None:
            return operate(model, Surgery()), done
        pruner, rankings = self._pruner(replace(subject, model=model), order.trial, scheme)
        pruned = pruner.apply(policy, rankings, will_train=order.trial.fidelity != "repaired")
        return pruned.model, done.then(pruned.surgery)

    def _pruner(self, subject: Subject, trial: Trial, scheme: Scheme) -> tuple[Pruner, dict[str, Ranking]]:
        workload, method = self._workload, self._config.fixed(trial.policy.overrides).methods.prune
        key = json.dumps([trial.parent, method, repr(scheme), shaping(trial.policy.overrides)])
        if self._last_pruner is None or self._last_pruner[0] != key:
            structure, sample = analyse(subject.model, subject.inputs(2)), subject.inputs(workload.sample_size)
            rankings = workload.rankings[method]
            if trial.parent is not None and rankings:
                rankings = subject.rank(method, structure, workload.task, workload.sample_size)
            self._last_pruner = key, Pruner(subject.model, structure, sample, scheme), rankings
        return self._last_pruner[1:]

    def _export(self, subject: Subject, model: nn.Module, surgery: Surgery, trial: Trial) -> tuple[Artifact, nn.Module]:
        """Also returns the model without its quantizers."""
        workload, example = self._workload, subject.inputs(self._config.target.batch_size)
        shipment = Shipment(model, trial.policy, example, workload.baseline.free_batch)
        sample = subject.inputs(min(_CALIBRATION_EXAMPLES[trial.fidelity], 2 * workload.sample_size))
        ranges = shipment.calibrate(sample, self._threads)
        manifest = replace(workload.manifest(trial.policy.overrides), surgery=surgery, activation_ranges=ranges)
        artifact = Artifact(shipment.file(ranges), save_weights(model), trial.policy, manifest, workload.tokenizer)
        return artifact, shipment.model

    def _time(self, subject: Subject, model: nn.Module, file: bytes, trial: Trial) -> Trial:
        target = self._config.target
        timed = Session(file, target.threads), subject.inputs(target.batch_size)
        # Other trials slow float code more than int8 code, so the int8 part of a file is measured against its like.
        share = len(trial.policy.int8) / max(len(trial.policy.layers), 1)
        (baseline, int8), seconds = self._references, _TIMING_SECONDS[trial.fidelity]
        baseline_ms, latency_ms = time_beside(baseline, timed, seconds * (1 - share))
        if share:
            int8_ms, own_ms = time_beside(int8, timed, seconds * share)
            by_int8 = baseline_ms / self._workload.int8_speedup * own_ms / int8_ms
            latency_ms = latency_ms ** (1 - share) * by_int8**share
        metrics = Metrics(0.0, latency_ms, count_macs(model, subject.inputs(2)), count_params(model), len(file))
        return replace(trial, metrics=metrics, baseline_latency_ms=baseline_ms)

    def _score(self, subject: Subject, session: Session, trial: Trial, rows: Tensor | None = None) -> Trial:
        assert trial.metrics
        task, baseline, targets = self._workload.task, self._workload.baseline, subject.validation.targets
        outputs, original = subject.validation.answered_by(session.predict, rows), baseline.outputs
        if not all(output.isfinite().all() for output in outputs):
            raise AutomcError("The exported file's outputs hold NaN or infinity")
        if rows is None:
            score = task.score(outputs, targets)
        else:
            # The same examples are hard for both models, so the difference is steadier than the score.
            original = [output[rows] for output in original]
            lost = task.score(original, targets[rows]) - task.score(outputs, targets[rows])
            score = task.score(baseline.outputs, targets) - lost
        divergence = max(float(task.divergence(outputs, original)), 0.0) if baseline.pretrained else None
        metrics = replace(trial.metrics, score=score)
        return replace(trial, status="completed", metrics=metrics, divergence=divergence, estimate=rows is not None)


def _as_trained(policy: Policy, scheme: Scheme) -> object:
    """What training sees of a policy, to which plain int8 and float are the same."""
    return {name: layer.channels for name, layer in policy.layers.items()}, scheme.coded(policy), scheme
