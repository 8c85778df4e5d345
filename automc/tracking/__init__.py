"""How a search is shown: in the terminal, in the report and in MLflow."""

from automc.tracking._inspection import print_inspection
from automc.tracking._mlflow_log import MlflowLog
from automc.tracking._mlflow_ui import show_ui
from automc.tracking._mlflow_unsent import send_unsent
from automc.tracking._progress import Progress, print_status
from automc.tracking._report import render_report, write_report

__all__ = [
    "MlflowLog",
    "Progress",
    "print_inspection",
    "print_status",
    "render_report",
    "send_unsent",
    "show_ui",
    "write_report",
]
