"""MLflow's UI, on loopback."""

import json
import logging
import os
import socket
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from automc.config import without_credentials
from automc.core import InputError
from automc.tracking._wording import one_line
from automc.tracking.mlflow._location import SERVERS, find_store
from automc.tracking.mlflow._pages import TRIALS_VIEW, VIEW_TAG

_LOOPBACK, _USUAL_PORT = "127.0.0.1", 5000
_DEFAULTS_PATH = "/automc-defaults.js"
_DEFAULTS_SCRIPT = "for (const [key, value] of Object.entries({})) localStorage[key] ??= JSON.stringify(value);"


def show_ui(place: Path | None, port: int | None, say: Callable[[str], None]) -> None:
    """Says a link to `place`. Unless its store is a server, serves that link until interrupted."""
    uri, page = find_store(place)
    if uri.startswith(SERVERS):
        say(one_line(without_credentials(uri).rstrip("/") + "/" + page))
        return
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with _listen(port) as listener:
        # In this process: `mlflow ui` imports MLflow twice, and its workers outlive a kill.
        server = make_server(_LOOPBACK, 0, _app(uri), threaded=True, fd=listener.fileno())
        say(f"MLflow is serving {without_credentials(uri)}. Ctrl-C ends it.")
        say(f"http://{_LOOPBACK}:{listener.getsockname()[1]}/{page}")
        server.serve_forever()


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server((_LOOPBACK, _USUAL_PORT))
    try:
        return socket.create_server((_LOOPBACK, port or 0))
    except OSError as error:
        raise InputError(f"--port: cannot listen on {port}: {os.strerror(error.errno or 0)}") from None


def _app(uri: str) -> Any:
    """MLflow's tracking server, without the assistant and the gateway, which run programs and call other hosts."""
    # MLflow reads these on import. The first also turns on its guard against other sites' requests.
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=uri, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_ENABLE_AI_GATEWAY="false"
    )
    warnings.filterwarnings("ignore", module="mlflow")
    from mlflow import MlflowException
    from mlflow.server import app, handlers

    from automc.tracking.mlflow._store import database_of, prepare_database

    # The UI asks for a presigned link first, and is meant to fall back when a local store has none.
    logging.getLogger(handlers.__name__).addFilter(lambda record: "Presigned download" not in record.getMessage())
    try:
        # A store that may only be read is served as it is.
        if (database := database_of(uri)) and os.access(database.parent, os.W_OK) and os.access(database, os.W_OK):
            prepare_database(database, uri)
        # Searches name their own artifact folders, so this one serves only experiments that are made in the UI.
        handlers.initialize_backend_stores(uri, uri, str(Path("mlflow-artifacts").resolve()))
    except MlflowException as error:
        raise InputError(f"MLflow cannot open the store: {one_line(without_credentials(error.message))}") from None
    _add_defaults(app, handlers._get_tracking_store())
    return app


def _add_defaults(app: Any, store: Any) -> None:
    """Has the UI open on its pages for training, with the trials' figures in view and its assistant's panel shut.

    MLflow keeps these settings in the browser, so a script puts them there unless the user has their own.
    """
    page = Path(app.static_folder, "index.html").read_text()
    app.view_functions["serve"] = lambda: page.replace("<head>", f'<head><script src="{_DEFAULTS_PATH}"></script>', 1)

    @app.route(_DEFAULTS_PATH)
    def defaults() -> tuple[str, dict[str, str]]:
        settings: dict[str, object] = {
            "mlflow.workflowType_v1": "machine_learning",
            "mlflow.assistant.fab.autoOpenedOnFirstLoad_v1": True,
        }
        for experiment in store.search_experiments():
            if any(tag.startswith(VIEW_TAG) for tag in experiment.tags):
                ids = json.dumps([experiment.experiment_id])
                settings[f"MLflowLocalStorage-1.1-ExperimentPage-{ids}-ReactComponentState"] = TRIALS_VIEW
        return _DEFAULTS_SCRIPT.format(json.dumps(settings)), {"Content-Type": "text/javascript"}
