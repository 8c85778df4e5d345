"""A search from end to end: prepare, search, finish, report."""

from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

import torch

from automc.config import Config, SpaceConfig, dump_config
from automc.core import ApplyRequest, Policy, Summary, Trial, UserObjects, to_json
from automc.engine._clock import Clock
from automc.engine._phases import check_plan, reaching_the_target, run_applied, run_phases
from automc.engine.planning._history import BASELINE, TrialHistory
from automc.engine.planning._time_budget import TimeBudget
from automc.engine.prepare._baseline import BaselineResult, measure_baseline
from automc.engine.prepare._inputs import Inputs, load_inputs
from automc.engine.prepare._pretraining import pretrain
from automc.engine.prepare._profiling import ModelProfile, survey
from automc.engine.prepare._shapes import describe_timing
from automc.engine.prepare._space import check_menu, find_menu
from automc.engine.results._conclusion import conclusion, doubts, write_documents
from automc.engine.results._final_measurements import score_on_test, time_again
from automc.engine.results._recorder import RunRecorder
from automc.engine.service._interruptions import naming_a_full_disk, stopping_on_request
from automc.models import save_weights
from automc.runtimes import LatencyTimer
from automc.search_spaces import CompressionSpace, requested_policy
from automc.store import RunFolder
from automc.tracking import MlflowLog, Progress, send_unsent

_LEAST_WAIT_FOR_MLFLOW = 30.0


def run_search(
    config: Config, started: float, given: UserObjects = UserObjects(), request: ApplyRequest | None = None
) -> Summary:
    """`started` is when the command began, on the monotonic clock. With a `request`, that one policy is applied."""
    if request:
        config = config.fixed(request.policy.overrides).model_copy(update={"space": config.space or SpaceConfig()})
    folder, clock = RunFolder(config.output), Clock(config.search.time, started)
    progress = Progress(config.search.time, clock.spent, config.output)
    with naming_a_full_disk(), folder.hold(create=config.pretrain is not None), stopping_on_request(folder), progress:
        before = folder.summary() if folder.is_a_run() and folder.trials() else None
        finished = before is not None and _is_finished(before, config)
        earlier = [] if finished else check_plan(config)
        with reaching_the_target(config, uses_cluster=not finished) as timer:
            progress.phase("Loading the model and the data")
            inputs = load_inputs(config, given)
            identity = inputs.identity | ({"policy": sha256(to_json(request)).hexdigest()} if request else {})
            if finished:
                with folder.claim(identity):
                    summary = send_unsent(folder, config.tracking.uri)
            else:
                prepared = _prepare(
                    inputs,
                    request,
                    folder.pretrained(identity) if config.pretrain else None,
                    clock,
                    timer,
                    progress,
                )
                with folder.claim(identity):
                    # An interrupted `apply` that has kept none of its training has all of its time again.
                    if before and (not request or before.trials.completed or folder.checkpoint()):
                        clock.resume(before.seconds, before.phases)
                    summary = _run(prepared, earlier, folder, clock, progress, before)
    assert summary
    progress.close(summary)
    return summary


@dataclass(frozen=True)
class _Prepared:
    inputs: Inputs
    measured: BaselineResult
    menu: CompressionSpace
    applied: Policy | None
    timer: LatencyTimer
    newly_trained: bool


def _prepare(
    inputs: Inputs,
    request: ApplyRequest | None,
    pretrained: bytes | None,
    clock: Clock,
    timer: LatencyTimer,
    progress: Progress,
) -> _Prepared:
    """All that may still refuse the input. It writes nothing."""
    config = inputs.config
    if config.pretrain:
        progress.phase("Training the baseline")
        inputs = pretrain(inputs, pretrained, clock.left())
    progress.phase("Measuring the baseline")
    measured = measure_baseline(inputs, timer)
    menu, applied = find_menu(inputs, measured), None
    if request and config.space:
        applied = requested_policy(request, menu.structure, config.space, menu.scheme)
        menu = replace(menu, knobs=())
    check_menu(config, menu, applied)
    return _Prepared(inputs, measured, menu, applied, timer, inputs.trained_here and not pretrained)


def _is_finished(summary: Summary, config: Config) -> bool:
    search, trials = config.search, summary.budget_trials
    more_trials = trials is not None and (search.trials is None or search.trials > trials)
    return summary.status in ("met", "unmet") and search.time <= summary.budget_seconds and not more_trials


def _run(
    prepared: _Prepared,
    earlier: list[Policy],
    folder: RunFolder,
    clock: Clock,
    progress: Progress,
    before: Summary | None,
) -> Summary:
    inputs, measured, config = prepared.inputs, prepared.measured, prepared.inputs.config
    if prepared.newly_trained:
        folder.save_pretrained(save_weights(inputs.subject.model))
    folder.write_text("config.yaml", dump_config(config))
    mlflow = MlflowLog(config.tracking.uri, config.output, config.name, before.mlflow if before else None)
    summary = Summary(
        name=config.name,
        metric=inputs.task.metric,
        budget_seconds=config.search.time,
        budget_trials=config.search.trials,
        hardware=measured.hardware,
        left_whole=prepared.menu.structure.left_whole if config.space else {},
        timed=describe_timing(config, inputs.subject.timed(config.target.batch_size), inputs.task),
        standard_error=measured.standard_error if measured.baseline.pretrained and measured.standard_error else None,
        higher_is_better=inputs.task.higher_is_better,
    )
    ledger = RunRecorder(folder, TrialHistory(inputs, measured), clock, mlflow, progress, summary)
    try:
        ledger.warn(*measured.warnings)
        _search(prepared, earlier, ledger, mlflow, progress, folder.log_path)
    except BaseException as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        ledger.publish(status="interrupted" if interrupted else "failed", reason=None if interrupted else str(error))
        raise
    finally:
        try:
            write_documents(config, ledger, folder)
        finally:
            warning = mlflow.finish(ledger.summary, max(clock.left(), _LEAST_WAIT_FOR_MLFLOW))
        ledger.warn(*filter(None, [warning]))
    return ledger.summary


def _search(
    prepared: _Prepared, earlier: list[Policy], ledger: RunRecorder, mlflow: MlflowLog, progress: Progress, log: Path
) -> None:
    inputs, measured, menu, timer = prepared.inputs, prepared.measured, prepared.menu, prepared.timer
    progress.phase("Measuring each choice's cost and sensitivity" if menu.knobs else "Preparing")
    surveyed = survey(inputs, measured, menu, ledger.clock, timer, prepared.applied)
    ledger.warn(*surveyed.warnings)
    if measured.baseline.pretrained:
        _record_baseline(ledger, surveyed, measured)
    config, cores, test = inputs.config, torch.get_num_threads(), inputs.data.test
    schedule = TimeBudget(config, surveyed, ledger, len(test or ()), cores)
    if foreign := next(filter(ledger.standings.is_foreign, ledger.front), None):
        ledger.warn(
            f"Earlier trials were timed on {foreign.hardware}. The front is timed again, and the rest set aside."
        )
        time_again(surveyed.workload, ledger, timer, schedule.final_timing_seconds)
    mlflow.start(config.model_dump(mode="json", exclude_none=True), ledger.attempts(), menu.structure.layers)
    with _logged_to(log):
        if prepared.applied:
            run_applied(schedule, prepared.applied, timer, progress)
        else:
            run_phases(schedule, earlier, timer, progress)
    ledger.clock.enter("report")
    if ledger.best:
        progress.phase("Timing the front again" + (", and scoring it on the test set" if test else ""))
        time_again(surveyed.workload, ledger, timer, schedule.final_timing_seconds)
        if test:
            score_on_test(surveyed.workload, ledger, test, cores)
    ledger.close()
    ledger.warn(*doubts(schedule))
    ledger.publish(**conclusion(schedule))


def _record_baseline(ledger: RunRecorder, surveyed: ModelProfile, measured: BaselineResult) -> None:
    """Again on resume, since its files are dropped at the end unless it is on the front."""
    workload, policy = surveyed.workload, surveyed.menu.policy({})
    trial = ledger.standings.trials.get(BASELINE) or Trial(
        BASELINE,
        "completed",
        "untouched",
        policy,
        origin="baseline",
        metrics=measured.goal.baseline,
        divergence=0.0,
        hardware=measured.hardware,
        baseline_latency_ms=measured.goal.baseline.latency_ms,
    )
    file, weights = workload.baseline.file, save_weights(workload.subject.model)
    ledger.record(trial, workload.artifact(file, weights, policy, workload.manifest({})))


@contextmanager
def _logged_to(path: Path) -> Iterator[None]:
    with path.open("a", buffering=1) as log, redirect_stdout(log), redirect_stderr(log):
        yield
