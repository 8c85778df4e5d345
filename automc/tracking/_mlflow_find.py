"""Finds the store that holds a run, or a folder's runs."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, unquote

from automc.config import without_credentials
from automc.core import InputError, MlflowRun
from automc.store import RunFolder
from automc.tracking._mlflow_log import DATABASE, sqlite_uri
from automc.tracking._wording import one_line

SERVERS = ("http://", "https://")
_SQLITE = "sqlite:///"
# MLflow otherwise opens on its pages for language models.
_FOR_TRAINING = "?workflowType=machine_learning"


def find_store(place: Path | None) -> tuple[str, str]:
    """The URI of the store, and the page of its UI that shows `place`: a run folder or a folder of runs."""
    if place is None or not (folder := RunFolder(place)).is_a_run():
        return _store_of_runs(place), f"/#/experiments{_FOR_TRAINING}"
    if run := folder.require_summary().mlflow:
        return _store_of_run(run, place)
    raise InputError(f"The search in {place} has not reached MLflow yet. Try again soon, or run it again.")


def _store_of_run(run: MlflowRun, folder: Path) -> tuple[str, str]:
    page = f"/runs/{quote(run.run_id)}"
    if run.uri.startswith(SERVERS):
        return run.uri, f"/#{page}"
    if not run.uri.startswith(_SQLITE):
        # The summary holds no password, and a folder from elsewhere must not choose what is connected to.
        if without_credentials(uri := os.environ.get("MLFLOW_TRACKING_URI", "")) == run.uri:
            return uri, f"/#{page}"
        raise InputError(f"This run is in {one_line(run.uri)}. Set MLFLOW_TRACKING_URI to that, with its password.")
    # A folder of runs that was moved or copied has its store with it.
    beside, recorded = folder.resolve().parent / DATABASE, _file_of(run.uri)
    for database in (beside, recorded):
        if experiment := _experiment_of(database, run.run_id):
            return sqlite_uri(database), f"/#/experiments/{quote(experiment)}{page}{_FOR_TRAINING}"
    places = " or ".join(dict.fromkeys(map(str, (beside, recorded))))
    raise InputError(f"This run is not in {one_line(places)}. Copy its {DATABASE} to beside the run folder.")


def _store_of_runs(folder: Path | None) -> str:
    uri = os.environ.get("MLFLOW_TRACKING_URI", "") if folder is None else ""
    if uri and not uri.startswith(_SQLITE):
        return uri
    places = [_file_of(uri)] if uri else [folder / DATABASE] if folder else [Path("runs", DATABASE), Path(DATABASE)]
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
