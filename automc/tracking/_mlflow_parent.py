import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlflow import MlflowException
from mlflow.entities import Metric, Param, Run, RunStatus, RunTag
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID
from mlflow.utils.time import get_current_time_millis

from automc.config import without_credentials
from automc.core import MlflowRun, Summary, Trial, to_json
from automc.store import REPORT, RunFolder, read_artifact
from automc.tracking import _mlflow_fields as fields
from automc.tracking._mlflow_model import log_model
from automc.tracking._mlflow_store import open_experiment

_DIGEST = "automc.digest"
_SEARCH = "automc.search_id"
_STATUSES = {"stopped": "KILLED", "interrupted": "KILLED", "failed": "FAILED"}


@dataclass
class _Child:
    run_id: str
    started: int
    digest: str | None
    """That of the last record to arrive whole."""
    marks: set[str]
    """Which of the tags `front` and `best` it has."""

    @classmethod
    def of(cls, run: Run) -> "_Child":
        digest = None if run.info.status == "RUNNING" else run.data.tags.get(_DIGEST)
        return cls(run.info.run_id, run.info.start_time, digest, run.data.tags.keys() & {"front", "best"})


class ParentRun:
    """A search's run in MLflow, with a child for each trial. Calls block, may raise, and are safe to repeat.

    `progressed` is called whenever the store has answered, with the size of the upload that comes next.
    """

    def __init__(
        self, uri: str, folder: Path, experiment: str, previous: MlflowRun | None, progressed: Callable[[int], None]
    ) -> None:
        self._folder, self._progressed = folder, progressed
        self._client, self._experiment_id = open_experiment(uri, experiment, folder)
        run = self._reopen(previous.run_id) if previous else None
        run = run or self._find_or_create(RunFolder(folder).search_id())
        self._id = run.info.run_id
        self._params: dict[str, str] = dict(run.data.params)
        self._model_digest = run.data.tags.get(_DIGEST)
        self._children = {int(child.data.tags["trial"]): _Child.of(child) for child in self._search_children()}
        self._described = False
        self.run = MlflowRun(without_credentials(uri), experiment, self._id)

    def describe(self, params: Mapping[str, Any]) -> None:
        if self._described:
            return
        wanted = fields.as_text(params)
        # MLflow never changes a parameter, but a resumed search may have a new budget.
        changed = {key: value for key, value in wanted.items() if self._params.get(key, value) != value}
        self._log(self._id, params=wanted | self._params, tags=fields.as_text({"resumed": changed}))
        self._described = True

    def record(self, trial: Trial, layers: Sequence[str]) -> None:
        duration = round(1000 * trial.seconds)
        if trial.number not in self._children:
            tags = {MLFLOW_PARENT_RUN_ID: self._id, "trial": str(trial.number)}
            started = get_current_time_millis() - duration
            run = self._client.create_run(self._experiment_id, started, tags, f"trial-{trial.number}")
            self._children[trial.number] = _Child.of(run)
        child = self._children[trial.number]
        digest = hashlib.sha256(to_json(trial)).hexdigest()
        if child.digest == digest:
            return
        # With a fixed timestamp, MLflow drops the points that it already has.
        curves = {"loss": trial.losses, "validation_score": trial.scores}
        points = [Metric(name, value, child.started, step) for name, curve in curves.items() for step, value in curve]
        self._log(
            child.run_id,
            params=fields.trial_params(trial, layers),
            tags=fields.trial_tags(trial) | {_DIGEST: digest},
            metrics=[*_now(fields.trial_metrics(trial)), *points],
        )
        self._end(child.run_id, trial.status, child.started + duration)
        child.digest = digest

    def close(self, summary: Summary) -> None:
        self._log(self._id, params={}, tags=fields.summary_tags(summary), metrics=_now(fields.summary_metrics(summary)))
        self._end(self._id, summary.status, get_current_time_millis())
        self._mark("front", {entry.trial for entry in summary.front})
        self._mark("best", {summary.best.trial} if summary.best else set())
        self._client.log_text(self._id, to_json(replace(summary, mlflow=self.run), indent=2).decode(), "summary.json")
        if (report := self._folder / REPORT).exists():
            self._client.log_artifact(self._id, str(report))
        if summary.best:
            self._log_best(self._folder / "best")

    def _reopen(self, run_id: str) -> Run | None:
        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        if run.info.lifecycle_stage != "active" or run.info.experiment_id != self._experiment_id:
            return None
        self._client.update_run(run_id, "RUNNING")
        return run

    def _find_or_create(self, search_id: str) -> Run:
        """A search that was killed just after it made its run has not noted the run's ID."""
        for found in self._client.search_runs([self._experiment_id], f"tags.`{_SEARCH}` = '{search_id}'"):
            if run := self._reopen(found.info.run_id):
                return run
        tags = {_SEARCH: search_id} if search_id else {}
        return self._client.create_run(self._experiment_id, tags=tags, run_name=self._folder.name)

    def _search_children(self) -> Iterator[Run]:
        query = f"tags.`{MLFLOW_PARENT_RUN_ID}` = '{self._id}' AND tags.trial LIKE '%'"
        page = self._client.search_runs([self._experiment_id], query)
        yield from page
        while page.token:
            self._progressed(0)
            page = self._client.search_runs([self._experiment_id], query, page_token=page.token)
            yield from page

    def _log(self, run_id: str, params: dict[str, str], tags: dict[str, str], metrics: Sequence[Metric] = ()) -> None:
        self._client.log_batch(
            run_id,
            metrics,
            [Param(*item) for item in params.items()],
            [RunTag(*item) for item in tags.items()],
            synchronous=True,
        )
        self._progressed(0)

    def _end(self, run_id: str, status: str, time: int) -> None:
        # The client's `set_terminated` would print a server's links on stdout, for every trial.
        code = RunStatus.from_string(_STATUSES.get(status, "FINISHED"))
        self._client._tracking_client.store.update_run_info(run_id, code, time, None)

    def _mark(self, tag: str, numbers: set[int]) -> None:
        for number, child in self._children.items():
            if number in numbers:
                self._client.set_tag(child.run_id, tag, "true", synchronous=True)
            elif tag in child.marks:
                self._client.delete_tag(child.run_id, tag)
            self._progressed(0)

    def _log_best(self, folder: Path) -> None:
        onnx = read_artifact(folder).onnx.read()
        digest = hashlib.sha256(onnx).hexdigest()
        if digest != self._model_digest:
            self._progressed(len(onnx) + sum(file.stat().st_size for file in folder.iterdir()))
            self._client.log_artifacts(self._id, str(folder), "best")
            uri = log_model(self._client, self._experiment_id, self._id, onnx)
            self._log(self._id, params={}, tags={"model_uri": uri, _DIGEST: digest})


def _now(metrics: Mapping[str, float]) -> list[Metric]:
    time = get_current_time_millis()
    return [Metric(name, value, time, 0) for name, value in metrics.items()]
