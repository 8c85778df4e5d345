"""Opens an MLflow store and its experiment, creating either where it is missing."""

from pathlib import Path
from urllib.parse import quote, urlsplit

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request
from sqlalchemy import make_url

_ARTIFACTS = "mlflow-artifacts"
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


def open_experiment(uri: str, name: str, run_folder: Path) -> tuple[MlflowClient, str]:
    """A client, and the experiment's ID."""
    engine = urlsplit(uri).scheme.partition("+")[0]
    # A server places artifacts itself. A bare database would put them in the working directory.
    artifacts = (run_folder.parent / _ARTIFACTS).as_uri() if engine in DATABASE_ENGINES else None
    if engine == "sqlite":
        database = Path(make_url(uri).database or "").resolve()
        artifacts = (database.parent / _ARTIFACTS).as_uri()
        _create_sqlite(database, artifacts)
        # MLflow pools connections for the life of the process, even to a file that has since been deleted.
        SqlAlchemyStore(uri, artifacts).engine.dispose()
    client = MlflowClient(uri)
    if client.get_experiment_by_name(name) is None:
        try:
            client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})
        except MlflowException as error:
            # Another search may have just created it.
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
    return client, client.get_experiment_by_name(name).experiment_id


def _create_sqlite(database: Path, artifacts: str) -> None:
    """MLflow's migrations take seconds and survive neither a rival nor a kill, so they run aside, under a lock."""
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(database.with_name(f".{database.name}.lock")):
        if database.exists():
            return
        draft = database.with_name(f".{database.name}.draft")
        draft.unlink(missing_ok=True)
        SqlAlchemyStore(f"sqlite:///{quote(str(draft))}", artifacts).engine.dispose()
        draft.rename(database)
