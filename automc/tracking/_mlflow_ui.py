"""MLflow's UI, on loopback."""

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
from automc.tracking._mlflow_find import SERVERS, find_store
from automc.tracking._wording import one_line

_LOOPBACK, _USUAL_PORT = "127.0.0.1", 5000


def show_ui(place: Path | None, port: int | None, say: Callable[[str], None]) -> None:
    """Says a link to `place`. Unless its store is a server, serves that link until interrupted."""
    uri, page = find_store(place)
    if uri.startswith(SERVERS):
        say(one_line(without_credentials(uri).rstrip("/") + page))
        return
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with _listen(port) as listener:
        # In this process: `mlflow ui` imports MLflow twice, and its workers outlive a kill.
        server = make_server(_LOOPBACK, 0, _app(uri), threaded=True, fd=listener.fileno())
        say(f"MLflow is serving {without_credentials(uri)}. Ctrl-C ends it.")
        say(f"http://{_LOOPBACK}:{listener.getsockname()[1]}{page}")
        server.serve_forever()


def _listen(port: int | None) -> socket.socket:
    with suppress(OSError):
        if port is None:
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

    try:
        # Searches name their own artifact folders, so this one serves only experiments that are made in the UI.
        handlers.initialize_backend_stores(uri, uri, str(Path("mlflow-artifacts").resolve()))
    except MlflowException as error:
        raise InputError(f"MLflow cannot open the store: {one_line(without_credentials(error.message))}") from None
    return app
