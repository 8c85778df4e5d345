"""Starts, follows and ends a search that runs in another process."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic, sleep
from typing import Literal
from uuid import uuid4

from automc.config import Config, without_credentials
from automc.core import AutomcError, InputError, Summary
from automc.engine.service._interruptions import refuse_windows
from automc.engine.service._jobs import Dashboard, JobState
from automc.store import JOB_VARIABLE, Job, RunFolder

_RESUME = "Run the same command again to resume."
_JOB_ENDING_SECONDS = 30
_STATUS_BY_EXIT_CODE: dict[int | None, Literal["met", "unmet", "interrupted"]] = {
    0: "met",
    3: "unmet",
    130: "interrupted",
}


def detach(config: Config, file: Path, overrides: Sequence[str]) -> tuple[Job, str | None]:
    """Submits `automc search`. Returns the job, and this machine's address if the job's driver runs here."""
    refuse_windows()
    if not config.cluster.dashboard:
        raise InputError("--detach needs cluster.dashboard, the URL of Ray's dashboard, as in http://127.0.0.1:8265")
    folder = RunFolder(config.output)
    folder.check()
    arguments = [override for override in overrides if not override.startswith("cluster.dashboard=")]
    store = [] if config.tracking.uri else _inherited("MLFLOW_TRACKING_URI")
    for setting in (*arguments, *store):
        if without_credentials(setting) != setting:
            raise InputError(
                f"{setting.partition('=')[0]}: Ray shows a job's command to all its users, and this holds a "
                "credential. With --detach, put it in the config file."
            )
    dashboard = Dashboard(config.cluster.dashboard)
    if _is_active(folder):
        raise InputError(f"Another search is running in {folder.path}. Stop it, or choose another `output`.")
    job, node = Job(dashboard.url, f"automc-{uuid4().hex[:12]}"), dashboard.own_node()
    if node:
        program = [*_inherited("AUTOMC_LEARN", "PYTHONPATH", "AUTOMC_CACHE", "OMP_NUM_THREADS"), sys.executable]
    else:
        program = [*_inherited("AUTOMC_LEARN"), "python"]
    # Ray sets OMP_NUM_THREADS=1 in the actor that runs a job.
    command = ["env", "-u", "OMP_NUM_THREADS", f"{JOB_VARIABLE}={job.submission_id}", *store, *program]
    command += ["-m", "automc", "search", str(file.absolute()), *arguments, "cluster.address=auto"]
    folder.write_job(job)
    try:
        dashboard.submit(job, f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(command)}", node)
    except InputError:
        folder.drop_job()
        raise
    return job, node


def current_summary(folder: RunFolder) -> Summary:
    """The folder's summary, corrected by what its lock and its job say: a driver that died could not write."""
    refuse_windows()
    running = folder.is_running()
    summary = folder.summary() if folder.is_a_run() else folder.require_summary()
    summary = summary or Summary(name=folder.path.name)
    # The second look is for a search that began between the first and the reading.
    if running or folder.is_running():
        if summary.status == "running" and summary.budget_seconds:
            return replace(summary, seconds=summary.seconds + folder.summary_age())
        return replace(summary, status="running", reason=None)
    try:
        if job := folder.job():
            return _with_job_state(summary, Dashboard.of(job).state(job))
    except InputError as error:
        summary = replace(summary, warnings=(*summary.warnings, str(error)))
    if summary.status == "running":
        return replace(summary, status="failed", reason=f"Its driver has died: nothing holds the folder. {_RESUME}")
    return summary


def stop(folder: RunFolder, seconds: float) -> bool:
    """Asks the search to stop as after Ctrl-C, and after `seconds` has Ray end its job. False if it was not running."""
    refuse_windows()
    if not folder.is_a_run():
        folder.require_summary()
    if not _is_active(folder):
        return False
    if folder.is_running():
        folder.request_stop()
        if _ends_within(folder, seconds):
            return True
    if job := folder.job():
        Dashboard.of(job).stop(job)
        if _ends_within(folder, _JOB_ENDING_SECONDS):
            return True
    raise AutomcError(f"The search in {folder.path} was asked to stop, and is still running. A kill loses no trial.")


def _inherited(*names: str) -> list[str]:
    return [f"{name}={os.environ[name]}" for name in names if os.environ.get(name)]


def _with_job_state(summary: Summary, state: JobState) -> Summary:
    if state.active:
        return replace(summary, status="running", reason=f"Its Ray Job is {state.status.lower()}.")
    status = "interrupted" if state.status == "STOPPED" else _STATUS_BY_EXIT_CODE.get(state.exit_code)
    if status:
        return summary if summary.status == status else replace(summary, status=status, reason=None)
    # The message ends with the driver's log, in which automc's own error comes last.
    first, *log = without_credentials(state.message).strip().splitlines() or [""]
    cause = first.partition(", last available logs")[0].rstrip(".") + "."
    if log:
        cause += f" {log[-1]}"
    return replace(summary, status="failed", reason=f"Its Ray Job failed: {cause}")


def _is_active(folder: RunFolder) -> bool:
    if folder.is_running():
        return True
    try:
        return bool((job := folder.job()) and Dashboard.of(job).state(job).active)
    except InputError:
        # Jobs end with their cluster.
        return False


def _ends_within(folder: RunFolder, seconds: float) -> bool:
    deadline = monotonic() + seconds
    while _is_active(folder):
        if monotonic() > deadline:
            return False
        sleep(0.5)
    return True
