"""Links into MLflow's UI, and the saved view that shows a search's trials."""

import json
from typing import Any
from urllib.parse import quote

# MLflow otherwise opens on its pages for language models.
FOR_TRAINING = "workflowType=machine_learning"
VIEW_TAG = "mlflow.sharedViewState."

_COLUMNS = ["tags.`result`", *(f"metrics.`{name}`" for name in ("score", "speedup", "size_bytes", "test_score"))]
TRIALS_VIEW: dict[str, Any] = {"selectedColumns": _COLUMNS, "orderByKey": "tags.`result`", "orderByAsc": True}
"""The state of the UI's table of runs that shows the best trial first, with the figures that matter."""


def saved_view(name: str, run_id: str, created: int) -> str:
    """The value of the experiment's tag that holds the view of one search's trials."""
    state = TRIALS_VIEW | {"searchFilter": f"tags.`mlflow.parentRunId` = '{run_id}'"}
    return json.dumps({"name": f"Trials of {name}", "createdAt": created, "state": json.dumps(state)})


def trials_page(experiment_id: str, run_id: str) -> str:
    return f"#/experiments/{quote(experiment_id)}/runs?viewStateShareKey={quote(run_id)}&{FOR_TRAINING}"


def run_page(experiment_id: str, run_id: str) -> str:
    return f"#/experiments/{quote(experiment_id)}/runs/{quote(run_id)}?{FOR_TRAINING}"
