"""A search from end to end: prepare, search, finish, report."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import nn

from automc.config import Config, SpaceConfig, dump_config
from automc.core import Artifact, Policy, Request, Summary, Trial, to_json
from automc.engine._baseline import Measured, measure_baseline
from automc.engine._clock import Clock
from automc.engine._closing import score_on_test, time_again
from automc.engine._inputs import Inputs, load_inputs
from automc.engine._ledger import Ledger
from automc.engine._phases import check_plan, run_applied, run_phases
from automc.engine._pretraining import pretrain
from automc.engine._schedule import Schedule
from automc.engine._standings import BASELINE, Standings
from automc.engine._survey import Survey, check_menu, find_menu, survey
from automc.engine._verdict import conclusion, doubts, write_documents
from automc.models import save_weights
from automc.reward import Reward
from automc.runtimes import hardware
from automc.search_spaces import Menu, requested_policy
from automc.store import RunFolder
from automc.tracking import MlflowLog, Progress

_LEAST_WAIT_FOR_MLFLOW = 30.0


def run_search(
    config: Config,
    started: float,
    model: nn.Module | None = None,
    data: Mapping[str, Any] | None = None,
    reward: Reward | None = None,
    request: Request | None = None,
) -> Summary:
    """`started` is when the command began, on the monotonic clock. With a `request`, that one policy is applied."""
    if request:
        config = config.fixed(request.policy.overrides).model_copy(update={"space": config.space or SpaceConfig()})
    folder, clock = RunFolder(config.output), Clock(config.search.time, started)
    folder.check()
    earlier = check_plan(config)
    progress = Progress(config.search.time, clock.spent, config.output)
    with progress:
        progress.phase("Loading the model and the data")
        inputs = load_inputs(config, model, data, reward)
        identity = inputs.identity | ({"policy": sha256(to_json(request)).hexdigest()} if request else {})
        if config.pretrain:
            progress.phase("Training the baseline")
            inputs = pretrain(inputs, folder.pretrained(identity), clock.left())
        progress.phase("Measuring the baseline")
        measured = measure_baseline(inputs)
        menu, applied = find_menu(inputs, measured), None
        if request and config.space:
            applied = requested_policy(request, menu.structure, config.space, menu.scheme)
            menu = replace(menu, knobs=())
        else:
            check_menu(config, menu)
        with folder.claim(identity):
            if inputs.trained_here:
                folder.save_pretrained(save_weights(inputs.subject.model))
            for warning in measured.warnings:
                progress.warn(warning)
            before = folder.summary() if folder.trials() else None
            if before and _is_finished(before, config):
                summary = before
            else:
                # An interrupted `apply` has kept none of its training, so it has all of its time again.
                if before and (not applied or before.trials.completed):
                    clock.resume(before.seconds, before.phases)
                summary = _run(inputs, measured, menu, earlier, applied, folder, clock, progress, before)
    progress.close(summary)
    return summary


def _is_finished(summary: Summary, config: Config) -> bool:
    search, trials = config.search, summary.budget_trials
    more_trials = trials is not None and (search.trials is None or search.trials > trials)
    return summary.status in ("met", "unmet") and search.time <= summary.budget_seconds and not more_trials


def _run(
    inputs: Inputs,
    measured: Measured,
    menu: Menu,
    earlier: list[Policy],
    applied: Policy | None,
    folder: RunFolder,
    clock: Clock,
    progress: Progress,
    before: Summary | None,
) -> Summary:
    config = inputs.config
    folder.write_text("config.yaml", dump_config(config))
    mlflow = MlflowLog(config.tracking.uri, config.output, config.name, before.mlflow if before else None)
    summary = Summary(
        name=config.name,
        metric=inputs.task.metric,
        budget_seconds=config.search.time,
        budget_trials=config.search.trials,
        hardware=hardware(),
        warnings=measured.warnings,
        left_whole=menu.structure.left_whole if config.space else {},
    )
    ledger = Ledger(folder, Standings(inputs, measured.goal), clock, mlflow, progress, summary)
    ledger.publish()
    try:
        progress.phase("Measuring each choice's cost and sensitivity" if menu.knobs else "Preparing")
        surveyed = survey(inputs, measured, menu, clock, applied)
        ledger.warn(*surveyed.warnings)
        if measured.baseline.pretrained:
            _record_baseline(ledger, surveyed, measured)
        mlflow.start(config.model_dump(mode="json", exclude_none=True), ledger.standings.attempts)
        cores, test = torch.get_num_threads(), inputs.data.test
        schedule = Schedule(config, surveyed, ledger, len(test or ()), cores)
        with _logged_to(folder.log_path):
            if applied:
                run_applied(schedule, applied, progress)
            else:
                run_phases(schedule, earlier, progress)
        clock.enter("report")
        if ledger.best:
            progress.phase("Timing the front again" + (", and scoring it on the test set" if test else ""))
            time_again(surveyed.workload, ledger, schedule.final_timing_seconds)
            if test:
                score_on_test(surveyed.workload, ledger, test, cores)
        ledger.close()
        ledger.warn(*doubts(schedule))
        ledger.publish(**conclusion(schedule))
    except BaseException as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        ledger.publish(status="interrupted" if interrupted else "failed", reason=None if interrupted else str(error))
        raise
    finally:
        write_documents(config, ledger, folder)
        if warning := mlflow.finish(ledger.summary, max(clock.left(), _LEAST_WAIT_FOR_MLFLOW)):
            ledger.warn(warning)
        ledger.publish()
    return ledger.summary


def _record_baseline(ledger: Ledger, surveyed: Survey, measured: Measured) -> None:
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
        hardware=hardware(),
        baseline_latency_ms=measured.goal.baseline.latency_ms,
    )
    weights = save_weights(workload.subject.model)
    ledger.record(trial, Artifact(workload.baseline.file, weights, policy, workload.manifest({}), workload.tokenizer))


@contextmanager
def _logged_to(path: Path) -> Iterator[None]:
    with path.open("a", buffering=1) as log, redirect_stdout(log), redirect_stderr(log):
        yield
