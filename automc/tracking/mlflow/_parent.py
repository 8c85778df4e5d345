"""A search's parent run in MLflow, and its trials' child runs."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlflow import MlflowException
from mlflow.entities import Metric, Param, Run, RunStatus, RunTag
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID, MLFLOW_RUN_NOTE
from mlflow.utils.time import get_current_time_millis

from automc.config import without_credentials
from automc.core import GGUF, ONNX, Entry, InputError, MlflowRun, Summary, Trial, to_json
from automc.store import REPORT, RunFolder, file_names
from automc.tracking.mlflow import _fields as fields
from automc.tracking.mlflow._artifacts import log_model, put_files, put_text
from automc.tracking.mlflow._location import Destination
from automc.tracking.mlflow._pages import VIEW_TAG, run_page, saved_view, trials_page
from automc.tracking.mlflow._store import database_of, open_experiment

_DIGEST = "automc.digest"
_SEARCH = "automc.search_id"
_FOLDER = "automc.folder"
_STATUSES = {"stopped": "KILLED", "interrupted": "KILLED", "failed": "FAILED"}


@dataclass
class _Child:
    """What the store holds of one trial, so that only changes are sent."""

    run_id: str
    started: int
    artifact_uri: str
    tags: dict[str, str]
    metrics: dict[str, float]

    @classmethod
    def of(cls, run: Run) -> "_Child":
        return cls(run.info.run_id, run.info.start_time, run.info.artifact_uri, run.data.tags, run.data.metrics)


class ParentRun:
    """A search's run in MLflow, with a child for each trial. Calls block, may raise, and are safe to repeat.

    `numbers` are those of the trials that are about to be sent. `progressed` is called whenever the store has
    answered, with the size of the upload that comes next.
    """

    def __init__(
        self,
        destination: Destination,
        previous: MlflowRun | None,
        numbers: Collection[int],
        progressed: Callable[[int], None],
    ) -> None:
        self._folder, self._progressed = RunFolder(destination.folder), progressed
        self._client, self._experiment_id = open_experiment(destination)
        # A database file moves with the run folders beside it, so their paths are relative to it.
        database = database_of(destination.uri)
        self._root = database.parent if database else Path("/")
        self._place = os.path.relpath(destination.folder, self._root)
        run, self._children = self._open(previous, {*numbers, *(trial.number for trial in self._folder.trials())})
        self._id, self._artifact_uri = run.info.run_id, run.info.artifact_uri
        self._params: dict[str, str] = dict(run.data.params)
        self._model_digest = run.data.tags.get(_DIGEST)
        self._described = False
        self.run = MlflowRun(without_credentials(destination.uri), destination.experiment, self._id)
        # A user may be allowed to add runs to an experiment, and not to change it.
        with suppress(MlflowException):
            view = saved_view(destination.folder.name, self._id, run.info.start_time)
            self._client.set_experiment_tag(self._experiment_id, VIEW_TAG + self._id, view)
            self.run = replace(self.run, experiment_id=self._experiment_id)

    def describe(self, params: Mapping[str, Any]) -> None:
        if self._described or not params:
            return
        wanted = fields.as_text(params)
        # MLflow never changes a parameter, but a resumed search may have a new budget.
        changed = {key: value for key, value in wanted.items() if self._params.get(key, value) != value}
        self._log(self._id, params=wanted | self._params, tags=fields.as_text({"resumed": changed}))
        self._described = True

    def record(self, trial: Trial, layers: Sequence[str], summary: Summary | None) -> None:
        """Writes one trial's child run.

        With the search's closing `summary`, the trial also gets its place in the result and its test score.
        """
        duration = round(1000 * trial.seconds)
        if trial.number not in self._children:
            tags = {MLFLOW_PARENT_RUN_ID: self._id, "trial": str(trial.number)}
            started = get_current_time_millis() - duration
            run = self._client.create_run(self._experiment_id, started, tags, f"trial-{trial.number}")
            self._children[trial.number] = _Child.of(run)
        child = self._children[trial.number]
        tags, metrics = fields.trial_tags(trial, summary), fields.trial_metrics(trial, summary)
        tags[_DIGEST] = hashlib.sha256(repr((trial.status, trial.losses, trial.scores)).encode()).hexdigest()
        if child.tags.get(_DIGEST) != tags[_DIGEST]:
            # With a fixed timestamp, MLflow drops the points that it already has.
            curves = {"loss": trial.losses, "validation_score": trial.scores}
            points = [Metric(name, y, child.started, step) for name, curve in curves.items() for step, y in curve]
            self._log(child.run_id, params=fields.trial_params(trial, layers), metrics=points)
            if trial.traceback:
                put_text(self._client, child.artifact_uri, "traceback.txt", without_credentials(trial.traceback))
            self._end(child.run_id, trial.status, child.started + duration)
        self._log(child.run_id, tags=_changes(tags, child.tags), metrics=_now(_changes(metrics, child.metrics)))
        child.tags |= tags
        child.metrics |= metrics
        for mark in ("front", "best"):
            if summary and mark in child.tags and mark not in tags:
                self._client.delete_tag(child.run_id, mark)
                del child.tags[mark]

    def close(self, summary: Summary) -> None:
        best = self._children.get(summary.best.trial) if summary.best else None
        links = {}
        if best:
            links["The best trial"] = run_page(self._experiment_id, best.run_id)
        if self.run.experiment_id:
            links["All trials"] = trials_page(self._experiment_id, self._id)
        tags = fields.summary_tags(summary) | {MLFLOW_RUN_NOTE: fields.description(summary, links)}
        self._log(self._id, tags=tags, metrics=_now(fields.summary_metrics(summary)))
        self._end(self._id, summary.status, get_current_time_millis())
        text = to_json(replace(summary, mlflow=self.run), indent=2).decode()
        put_text(self._client, self._artifact_uri, "summary.json", text)
        if (report := self._folder.path / REPORT).exists():
            put_files(self._client, self._artifact_uri, {REPORT: report})
        if summary.best:
            self._log_best(summary.best, best)

    def _open(self, previous: MlflowRun | None, numbers: set[int]) -> tuple[Run, dict[int, _Child]]:
        """This folder's parent run and its children, or else a new run."""
        search_id = self._folder.search_id()
        for run in self._candidates(previous, search_id):
            if run.info.lifecycle_stage != "active" or run.info.experiment_id != self._experiment_id:
                continue
            if self._belongs_to_a_copy(run, search_id):
                continue
            children = {int(child.data.tags["trial"]): _Child.of(child) for child in self._search_children(run)}
            # A trial that this folder lacks came from a copy, perhaps on another machine.
            if children.keys() <= numbers:
                self._client.update_run(run.info.run_id, "RUNNING")
                self._log(run.info.run_id, tags={_FOLDER: self._place})
                return run, children
        tags = {_SEARCH: search_id, _FOLDER: self._place}
        return self._client.create_run(self._experiment_id, tags=tags, run_name=self._folder.path.name), {}

    def _candidates(self, previous: MlflowRun | None, search_id: str) -> Iterator[Run]:
        if previous:
            try:
                yield self._client.get_run(previous.run_id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        # A search that was killed just after it made its run has not noted the run's ID.
        if search_id:
            yield from self._client.search_runs([self._experiment_id], f"tags.`{_SEARCH}` = '{search_id}'")

    def _belongs_to_a_copy(self, run: Run, search_id: str) -> bool:
        """Whether another folder wrote the run and still holds this search. If it is gone, this one was moved."""
        place = run.data.tags.get(_FOLDER, self._place)
        try:
            return place != self._place and RunFolder(self._root / place).search_id() == search_id
        except (InputError, OSError):
            return True

    def _search_children(self, parent: Run) -> Iterator[Run]:
        query = f"tags.`{MLFLOW_PARENT_RUN_ID}` = '{parent.info.run_id}' AND tags.trial LIKE '%'"
        page = self._client.search_runs([self._experiment_id], query)
        yield from page
        while page.token:
            self._progressed(0)
            page = self._client.search_runs([self._experiment_id], query, page_token=page.token)
            yield from page

    def _log(
        self, run_id: str, params: Mapping[str, str] = {}, tags: Mapping[str, str] = {}, metrics: Sequence[Metric] = ()
    ) -> None:
        if params or tags or metrics:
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

    def _log_best(self, entry: Entry, child: _Child | None) -> None:
        """The best model's files go to the parent run and to its own trial's, and its ONNX file to a logged model."""
        folder = self._folder.path / "best"
        files = {name: folder / name for name in file_names(folder)}
        with files.get(GGUF, folder / ONNX).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if digest == self._model_digest:
            return
        size = sum(path.stat().st_size for path in files.values())
        self._progressed(size)
        put_files(self._client, self._artifact_uri, {f"best/{name}": path for name, path in files.items()})
        if child:
            self._progressed(size)
            put_files(self._client, child.artifact_uri, files)
        if GGUF in files:  # MLflow has no flavour for it.
            self._log(self._id, tags={_DIGEST: digest})
            return
        self._progressed(size)
        model = log_model(self._client, self._experiment_id, self._id, files[ONNX])
        metrics = _now(fields.entry_metrics(entry), model.model_id)
        self._log(self._id, tags={"model_uri": model.model_uri, _DIGEST: digest}, metrics=metrics)


def _changes(wanted: Mapping[str, Any], held: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in wanted.items() if held.get(key) != value}


def _now(metrics: Mapping[str, float], model_id: str | None = None) -> list[Metric]:
    time = get_current_time_millis()
    return [Metric(name, value, time, 0, model_id=model_id) for name, value in metrics.items()]
