import subprocess
import sys
from contextlib import contextmanager

import psutil


@contextmanager
def automc_ui(*arguments, cwd=None):
    """Yields the link that the command prints, and its process, which is a whole MLflow tracking server."""
    argv = [sys.executable, "-m", "automc", "ui", *arguments]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, cwd=cwd) as server:
        try:
            assert server.stdout.readline().startswith("MLflow is serving")
            yield server.stdout.readline().strip(), psutil.Process(server.pid)
        finally:
            server.terminate()
    assert server.returncode == 0
