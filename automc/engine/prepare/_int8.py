"""Plain int8 of the whole model: the first trial, made in the driver from the baseline's own graph."""

from collections.abc import Collection
from dataclasses import replace
from time import monotonic

import torch

from automc.core import Artifact, ModelFile, Origin, Policy, Scheme, Trial
from automc.engine.planning import TrialRequest, acts_before_training, defaults
from automc.engine.prepare._references import plain_int8
from automc.engine.trial._runner import CALIBRATION_EXAMPLES, scored
from automc.engine.trial._workload import Int8Reference, Workload
from automc.runtimes import LatencyTimer, OnnxGraph, check_free_axes, runtime_of
from automc.search_spaces import CompressionSpace


class PlainInt8:
    """The untouched model with some layers in int8, written and timed."""

    def __init__(self, workload: Workload, graph: OnnxGraph, layers: Collection[str], timer: LatencyTimer) -> None:
        config, original, started = workload.config, workload.original, monotonic()
        sample = original.inputs(min(CALIBRATION_EXAMPLES["repaired"], 2 * workload.sample_size))
        file, self._calibration = plain_int8(graph, layers, sample, workload.baseline.spec.int8)
        files = [(each, original.timed(config.target.batch_size)) for each in (workload.baseline.file, file)]
        # A thousand runs of the baseline are enough, however long the search may take.
        seconds = max(min(0.003 * config.search.time, workload.baseline.metrics.latency_ms, 2.0), 0.5)
        in_float, in_int8 = timer.in_turn(files, seconds)
        self.reference = Int8Reference(file, in_float.ms / in_int8.ms)
        self.seconds = monotonic() - started
        self._workload = workload

    def as_trial(self, request: TrialRequest, started: float, weights: ModelFile) -> tuple[Trial, Artifact]:
        """The result of a request for this very file. `weights` are the original's."""
        workload, file, begun = self._workload, self.reference.file, monotonic()
        runtime, baseline = runtime_of(workload.config.target), workload.baseline
        latency_ms = baseline.metrics.latency_ms / self.reference.speedup
        trial = replace(
            request.unfinished(started),
            metrics=replace(baseline.metrics, latency_ms=latency_ms, size_bytes=runtime.size_bytes(file)),
            baseline_latency_ms=baseline.metrics.latency_ms,
            hardware=baseline.hardware,
        )
        runner = runtime.open(file, torch.get_num_threads())
        check_free_axes(runner, workload.original.model, workload.original.inputs(2), baseline.spec)
        trial = scored(trial, workload, runner)
        manifest = workload.manifest(request.policy.overrides, scheme=Scheme()).calibrated(self._calibration)
        trial = replace(trial, seconds=self.seconds + monotonic() - begun)
        return trial, workload.artifact(file, weights, request.policy, manifest)


def int8_request(workload: Workload, space: CompressionSpace, number: int) -> TrialRequest:
    """The request for plain int8, with the default of every hyperparameter that it could depend on."""
    overrides = defaults(filter(acts_before_training, workload.config.hyperparameters()))
    point = overrides | space.unpruned(int8=True)
    if workload.config.methods.granularity != "channel":
        overrides["methods.granularity"] = "channel"
    return TrialRequest(number, "repaired", space.policy(point, overrides), Origin.INT8, point)


def is_plain_int8(policy: Policy, workload: Workload) -> bool:
    """Whether a policy asks for nothing but some layers in ordinary int8."""
    whole = all(layer.channels == workload.structure.layers[name].outputs for name, layer in policy.layers.items())
    packed = Scheme(granularity=workload.config.methods.granularity).coded(policy)
    has_more = policy.removed_blocks or policy.settings or policy.float16 or policy.ranks or packed
    return bool(policy.int8) and whole and not has_more
