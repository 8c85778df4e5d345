"""Runs `target.command`, the user's program that times a file on another device."""

import hashlib
import math
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from automc.config import TargetConfig
from automc.core import InputError, ModelFile

_TIMEOUT_SECONDS = 300
_LONGEST_QUOTE = 300


def check_command(command: str) -> None:
    program = shlex.split(command)[0]
    if shutil.which(program) is None:
        problem = "is not executable" if Path(program).exists() else "was not found"
        raise InputError(f"target.command: {program} {problem}")


def ask_command(target: TargetConfig, file: ModelFile, name: str) -> float:
    """The file's latency, in milliseconds."""
    assert target.command
    check_command(target.command)
    environment = os.environ | {"AUTOMC_THREADS": str(target.threads), "AUTOMC_BATCH_SIZE": str(target.batch_size)}
    # Trials run side by side, but the device must time one file at a time.
    digest = hashlib.sha256(f"{os.getuid()} {target.command}".encode()).hexdigest()[:16]
    with FileLock(Path(tempfile.gettempdir(), f"automc-{digest}.lock")), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(file.read())
        line = _last_line(_output_of([*shlex.split(target.command), str(path)], environment))
    with suppress(ValueError):
        if 0 < (milliseconds := float(line.removesuffix("ms"))) < math.inf:
            return milliseconds
    raise InputError(f"target.command must print milliseconds, a number above 0, as its last line; it printed {line!r}")


def _output_of(argv: list[str], environment: dict[str, str]) -> bytes:
    # Files, since a daemon that the command starts, as adb does, would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=environment, start_new_session=True
            )
        except OSError as error:
            raise InputError(f"target.command: {argv[0]} cannot be run: {error.strerror}") from None
        try:
            status = process.wait(_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise InputError(f"target.command gave no answer in {_TIMEOUT_SECONDS} s") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output.seek(0)
        errors.seek(0)
        if status:
            raise InputError(f"target.command ended with status {status}: {_last_line(errors.read() or output.read())}")
        return output.read()


def _last_line(text: bytes) -> str:
    return text.decode(errors="replace").strip().rpartition("\n")[2].strip()[:_LONGEST_QUOTE]
