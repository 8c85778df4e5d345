"""How a search is shown: in the terminal, in the report and in MLflow."""

from automc.tracking.mlflow._log import MlflowLog, send_unsent
from automc.tracking.mlflow._ui import show_ui
from automc.tracking.report._page import render_report, write_report
from automc.tracking.terminal._inspection import print_inspection
from automc.tracking.terminal._progress import Progress
from automc.tracking.terminal._result import print_status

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
