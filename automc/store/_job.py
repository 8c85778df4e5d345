from dataclasses import dataclass
from typing import Literal

JOB_VARIABLE = "AUTOMC_JOB"
"""Holds the submission ID in the job's own environment."""


@dataclass(frozen=True)
class Job:
    """`automc-job.json`: the Ray Job that a detached search runs as."""

    dashboard: str
    """Without credentials."""
    submission_id: str
    format: Literal[1] = 1
