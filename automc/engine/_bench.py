"""One trial: prune and repair, fine-tune, quantize and export, score and time."""

import json
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from time import monotonic, time

from torch import Tensor, nn

from automc.core import Artifact, AutomcError, Metrics, Policy, Surgery, Trial
from automc.engine._fine_tune import FineTuner
from automc.engine._orders import Order, Outcome, Placement
from automc.engine._scoring import predict
from automc.engine._workload import Subject, Workload, shaping, spread_rows
from automc.graph import analyse, count_macs, count_params, operate
from automc.models import load_weights, save_weights
from automc.policies import RANKINGS, Pruner, Ranking
from automc.runtimes import Session, calibrate, export_float, hardware, quantize, serialise, time_beside
from automc.search_spaces import INT8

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

    def run(self, order: Order) -> Iterator[Outcome]:
        """Yields wherever the trial could stop."""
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
        artifact = self._export(subject, model, surgery, trial)
        trial = self._time(subject, model, artifact.onnx, trial)
        session = Session(artifact.onnx, self._threads)
        if trial.fidelity == "repaired" and len(subject.validation) > 1.5 * self._workload.estimate_size:
            rows = spread_rows(subject.validation, self._workload.estimate_size)
            yield Outcome(self._score(subject, session, trial, rows))
        yield Outcome(self._score(subject, session, trial), artifact, final=True)

    def _prune(self, subject: Subject, order: Order) -> tuple[nn.Module, Surgery]:
        policy, model, done = order.trial.policy, subject.model, Surgery()
        if order.parent:
            done = order.parent.manifest.surgery
            model = operate(model, done)
            load_weights(model, order.parent.safetensors)
        if self._config.space is None or (order.parent and _same_widths(order.parent.policy, policy)):
            return operate(model, Surgery()), done
        pruner, rankings = self._pruner(replace(subject, model=model), order.trial)
        pruned = pruner.apply(policy, rankings)
        return pruned.model, done.then(pruned.surgery)

    def _pruner(self, subject: Subject, trial: Trial) -> tuple[Pruner, dict[str, Ranking]]:
        method = self._config.fixed(trial.policy.overrides).methods.prune
        key = json.dumps([trial.parent, method, shaping(trial.policy.overrides)])
        if self._last_pruner is None or self._last_pruner[0] != key:
            structure, sample = analyse(subject.model, subject.inputs(2)), subject.inputs(self._workload.sample_size)
            known = self._workload.rankings[method]
            rankings = known if trial.parent is None else RANKINGS[method](subject.model, structure, sample)
            self._last_pruner = key, Pruner(subject.model, structure, sample), rankings
        return self._last_pruner[1:]

    def _export(self, subject: Subject, model: nn.Module, surgery: Surgery, trial: Trial) -> Artifact:
        workload, config = self._workload, self._config.fixed(trial.policy.overrides)
        graph = export_float(model, subject.inputs(config.target.batch_size), workload.baseline.free_batch)
        int8 = {name for name, layer in trial.policy.layers.items() if layer.bits == INT8}
        sample = subject.inputs(min(_CALIBRATION_EXAMPLES[trial.fidelity], 2 * workload.sample_size))
        ranges = calibrate(graph, int8, sample, self._threads)
        manifest = replace(workload.manifest(trial.policy.overrides), surgery=surgery, activation_ranges=ranges)
        return Artifact(serialise(quantize(graph, int8, ranges)), save_weights(model), trial.policy, manifest)

    def _time(self, subject: Subject, model: nn.Module, file: bytes, trial: Trial) -> Trial:
        target = self._config.target
        timed = Session(file, target.threads), subject.inputs(target.batch_size)
        # Other trials slow float code more than int8 code, so the int8 part of a file is measured against its like.
        share = fmean([layer.bits == INT8 for layer in trial.policy.layers.values()] or [0])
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
        outputs, original = predict(session, subject.validation, rows), baseline.outputs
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


def _same_widths(one: Policy, other: Policy) -> bool:
    first, second = ({name: layer.channels for name, layer in policy.layers.items()} for policy in (one, other))
    return first == second
