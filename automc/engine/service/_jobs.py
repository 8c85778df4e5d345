"""Ray's Jobs API, with failures in the user's terms."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from automc._ray_private import job_client, local_node_ids
from automc.config import without_credentials
from automc.core import InputError
from automc.engine.cluster._cleanup import environment
from automc.store import Cache, Job, write_file

_ANSWER_SECONDS = 30
_OVERRIDE = "RAY_API_SERVER_ADDRESS"


@dataclass(frozen=True)
class JobState:
    """What Ray reports of a job."""

    status: str
    """Ray's: PENDING, RUNNING, STOPPED, SUCCEEDED or FAILED."""
    message: str
    exit_code: int | None

    @property
    def active(self) -> bool:
        return self.status in ("PENDING", "RUNNING")


class Dashboard:
    """A client of Ray's dashboard. Every call raises InputError if it does not answer, or refuses."""

    def __init__(self, url: str) -> None:
        url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.url = without_credentials(url)
        # Ray takes any other scheme for a module to import.
        if not re.fullmatch(r"https?://\S+", url):
            raise InputError(f"cluster.dashboard must be a URL such as http://127.0.0.1:8265, not {self.url!r}.")
        if find_spec("aiohttp_cors") is None:
            raise InputError("Ray Jobs need an extra: pip install 'automc[cluster]'")
        # Ray lets this variable, or else RAY_ADDRESS, overrule the address that it is given.
        with self._explained(), environment({_OVERRIDE: url}):
            self._client = job_client(url, _ANSWER_SECONDS)

    @classmethod
    def of(cls, job: Job) -> Self:
        """Requests carry the cluster's token, so a run folder from elsewhere must not choose where they go."""
        named = os.environ.get(_OVERRIDE, "")
        if without_credentials(named).rstrip("/") == job.dashboard:
            return cls(named)
        if not _submission_marker(job.dashboard).exists():
            raise InputError(f"Its job was submitted elsewhere. To ask Ray about it, set {_OVERRIDE}={job.dashboard}")
        return cls(job.dashboard)

    def own_node(self) -> str | None:
        """This machine's address in the cluster, if it is a node."""
        with self._explained():
            nodes = self._client.nodes()
        here = local_node_ids()
        return next((node["node_ip"] for node in nodes if node["state"] == "ALIVE" and node["node_id"] in here), None)

    def submit(self, job: Job, command: str, node: str | None) -> None:
        with suppress(OSError):
            write_file(_submission_marker(self.url), self.url.encode())
        resources = {f"node:{node}": 0.001} if node else None
        with self._explained():
            self._client.submit_job(entrypoint=command, submission_id=job.submission_id, entrypoint_resources=resources)

    def state(self, job: Job) -> JobState:
        with self._explained():
            found = self._client.get_job_info(job.submission_id)
        return JobState(found.status.value, found.message or "", found.driver_exit_code)

    def stop(self, job: Job) -> None:
        with self._explained():
            self._client.stop_job(job.submission_id)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError:
            raise InputError(
                f"cluster.dashboard: {self.url} needs a token, and this machine's is missing or wrong. "
                "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head node."
            ) from None
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            cause = " ".join(without_credentials(str(error)).split())[:200]
            outcome = "Ray's dashboard refused" if isinstance(error, RuntimeError) else "no Ray dashboard answers"
            raise InputError(f"cluster.dashboard: {outcome} at {self.url} ({cause})") from None


def _submission_marker(url: str) -> Path:
    return Cache().root / "dashboards" / sha256(url.encode()).hexdigest()
