"""Which store a search goes to, and which holds a run. Nothing here imports MLflow."""

import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from automc.config import without_credentials
from automc.core import InputError, MlflowRun
from automc.store import RunFolder
from automc.tracking._wording import one_line
from automc.tracking.mlflow._pages import FOR_TRAINING, run_page, trials_page

DATABASE = "mlflow.db"
SERVERS = ("http://", "https://")
_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Destination:
    """The store and the experiment that a run folder's record goes to."""

    uri: str
    experiment: str
    folder: Path


def sqlite_uri(database: Path) -> str:
    return f"{_SQLITE}{quote(str(database.resolve()))}"


def default_uri(run_folder: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(run_folder.parent / DATABASE)


def check_destination(destination: Destination) -> None:
    """Refuses what MLflow never will take, so that it does not pass for an outage."""
    uri = destination.uri
    if uri.partition("://")[0] == "databricks":
        if not destination.experiment.startswith("/"):
            raise InputError("Databricks names an experiment by a path. Set tracking.experiment, as in /Shared/automc")
        return
    is_allowed = os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1")
    if (uri.startswith("file:") or "://" not in uri) and not uri.startswith(("databricks", "arn:")) and not is_allowed:
        raise InputError(
            f"MLflow no longer takes a folder as its store, as in {one_line(uri)}. Set tracking.uri or "
            "MLFLOW_TRACKING_URI to a server or a database, such as sqlite:///mlflow.db, or leave both unset"
        )


def find_store(place: Path | None) -> tuple[str, str]:
    """The URI of the store, and the page of its UI that shows `place`: a run folder or a folder of runs."""
    if place is None or not (folder := RunFolder(place)).is_a_run():
        return _store_of_runs(place), f"#/experiments?{FOR_TRAINING}"
    if run := folder.require_summary().mlflow:
        return _store_of_run(run, place)
    raise InputError(f"The search in {place} has not reached MLflow yet. Try again soon, or run it again.")


def _store_of_run(run: MlflowRun, folder: Path) -> tuple[str, str]:
    # An earlier release saved no view of the trials, and did not note the experiment's ID.
    page = trials_page(run.experiment_id, run.run_id) if run.experiment_id else f"#/runs/{quote(run.run_id)}"
    if run.uri.startswith(SERVERS):
        return run.uri, page
    if not run.uri.startswith(_SQLITE):
        # The summary holds no password, and a folder from elsewhere must not choose what is connected to.
        if without_credentials(uri := os.environ.get("MLFLOW_TRACKING_URI", "")) == run.uri:
            return uri, page
        raise InputError(f"This run is in {one_line(run.uri)}. Set MLFLOW_TRACKING_URI to that, with its password.")
    # A folder of runs that was moved or copied has its store with it.
    beside, recorded = folder.resolve().parent / DATABASE, _file_of(run.uri)
    for database in (beside, recorded):
        if experiment := _experiment_of(database, run.run_id):
            return sqlite_uri(database), page if run.experiment_id else run_page(experiment, run.run_id)
    places = " or ".join(dict.fromkeys(map(str, (beside, recorded))))
    raise InputError(f"This run is not in {one_line(places)}. Copy its {DATABASE} to beside the run folder.")


def _store_of_runs(folder: Path | None) -> str:
    uri = os.environ.get("MLFLOW_TRACKING_URI", "") if folder is None else ""
    if uri and not uri.startswith(_SQLITE):
        return uri
    if uri:
        places = [_file_of(uri)]
    elif folder:
        places = [folder / DATABASE]
    else:
        places = [Path("runs", DATABASE), Path(DATABASE)]
    for database in places:
        if _experiment_of(database, "%"):
            return sqlite_uri(database)
    raise InputError(f"There are no MLflow runs in {places[0]}. Give a run folder, or the folder that holds it.")


def _file_of(uri: str) -> Path:
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0]))


def _experiment_of(database: Path, run_pattern: str) -> str | None:
    """MLflow would take seconds to say, and would create a store that is missing."""
    try:
        with closing(sqlite3.connect(f"{database.resolve().as_uri()}?mode=ro", uri=True)) as connection:
            row = connection.execute("SELECT experiment_id FROM runs WHERE run_uuid LIKE ?", [run_pattern]).fetchone()
    except sqlite3.Error:
        return None
    return str(row[0]) if row else None
