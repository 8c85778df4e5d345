"""Opens an MLflow store and its experiment, creating either where it is missing."""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.store.db.utils import _upgrade_db
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.rest_utils import http_request
from sqlalchemy import NullPool, create_engine, make_url

from automc.store import RunFolder
from automc.tracking.mlflow._location import DATABASE, Destination, sqlite_uri

_ARTIFACTS = "mlflow-artifacts"
_ARTIFACT_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}
_ANSWER_SECONDS = 15


def require_answer(uri: str) -> None:
    """MLflow's client would retry a server that is down for minutes, and sleep through its return."""
    if urlsplit(uri).scheme not in ("http", "https"):
        return
    try:
        http_request(get_default_host_creds(uri), "/health", "GET", max_retries=0, timeout=_ANSWER_SECONDS)
    except MlflowException as error:
        cause: BaseException = error
        while cause.__context__:
            cause = cause.__context__
        raise ConnectionError(f"it does not answer ({cause})") from error


def open_experiment(destination: Destination) -> tuple[MlflowClient, str]:
    """A client, and the experiment's ID."""
    uri, name = destination.uri, destination.experiment
    # A server places artifacts itself. A bare database would put them in the working directory.
    artifacts = None
    if database := database_of(uri):
        prepare_database(database, uri)
        artifacts = (database.parent / _ARTIFACTS).as_uri()
    elif _engine_name(uri) in DATABASE_ENGINES:
        artifacts = (destination.folder.parent / _ARTIFACTS).as_uri()
    client = MlflowClient(uri)
    if client.get_experiment_by_name(name) is None:
        try:
            client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})
        except MlflowException as error:
            # Another search may have just created it.
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
    experiment = client.get_experiment_by_name(name)
    # A deleted experiment keeps its name, and takes no runs.
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return client, experiment.experiment_id


def database_of(uri: str) -> Path | None:
    """The file of a SQLite store."""
    return Path(make_url(uri).database or "").resolve() if _engine_name(uri) == "sqlite" else None


def prepare_database(database: Path, uri: str) -> None:
    """Creates a SQLite store, or migrates automc's own, and points its records at the artifacts beside it."""
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(database.with_name(f".{database.name}.lock")):
        if not database.exists():
            _migrate(database)
        try:
            _check_schema(uri, database)
        except MlflowException:
            if not _is_own(database):
                raise
            _migrate(database)
            _check_schema(uri, database)
        _follow_artifacts(database)


def _engine_name(uri: str) -> str:
    return urlsplit(uri).scheme.partition("+")[0]


def _is_own(database: Path) -> bool:
    """Whether it is the default store of a run folder. Another may serve an older MLflow too."""
    return database.name == DATABASE and any(RunFolder(path).is_a_run() for path in database.parent.iterdir())


def _check_schema(uri: str, database: Path) -> None:
    try:
        SqlAlchemyStore(uri, (database.parent / _ARTIFACTS).as_uri())
    finally:
        # MLflow pools connections for the life of the process, even to a file that has since been replaced.
        SqlAlchemyStore._get_or_create_engine(uri).dispose()


def _migrate(database: Path) -> None:
    """MLflow's migrations survive neither a rival nor a kill, so they run on a draft, under the caller's lock."""
    draft = database.with_name(f".{database.name}.draft")
    draft.unlink(missing_ok=True)
    if database.exists():
        with closing(sqlite3.connect(database)) as source, closing(sqlite3.connect(draft)) as target:
            source.backup(target)
        _upgrade_db(create_engine(sqlite_uri(draft), poolclass=NullPool))
    else:
        SqlAlchemyStore(sqlite_uri(draft), (database.parent / _ARTIFACTS).as_uri()).engine.dispose()
    draft.replace(database)


def _follow_artifacts(database: Path) -> None:
    """MLflow records artifacts by absolute path, which a move or a copy of the project outdates."""
    folder = database.parent / _ARTIFACTS
    with closing(sqlite3.connect(database, timeout=_ANSWER_SECONDS)) as connection, connection:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for (old,) in connection.execute(query, [f"file://%/{_ARTIFACTS}"]).fetchall():
            # If only the database was moved, its artifacts are still where they were.
            stayed = Path(local_file_uri_to_path(old)).is_dir() and not folder.is_dir()
            if old == folder.as_uri() or stayed:
                continue
            for table, column in _ARTIFACT_COLUMNS.items():
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"old": old, "new": folder.as_uri()},
                )
