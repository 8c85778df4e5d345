import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import quote


@contextmanager
def mlflow_server(runs, port):
    store = f"--backend-store-uri=sqlite:///{quote(str(runs / 'mlflow.db'))}"
    argv = [sys.executable, "-m", "mlflow", "server", "--workers=1", f"--port={port}", store]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(argv, env=environment, start_new_session=True) as server:
        try:
            while True:
                assert server.poll() is None
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield
        finally:
            os.killpg(server.pid, signal.SIGKILL)
