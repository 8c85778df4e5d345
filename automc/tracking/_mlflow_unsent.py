"""Makes up for an MLflow store that was down when a search finished."""

from dataclasses import replace

from automc.config import load_config
from automc.core import Summary
from automc.store import RunFolder
from automc.tracking._mlflow_log import MlflowLog, says_unsent
from automc.tracking._report import write_report
from automc.tracking._trials import comparable

_LONGEST_SECONDS = 600.0


def send_unsent(folder: RunFolder, uri: str | None) -> Summary | None:
    """Returns the folder's summary, which keeps a warning only if the store still fails. The caller holds the claim."""
    summary = folder.summary()
    if summary is None or not any(map(says_unsent, summary.warnings)):
        return summary
    summary = replace(summary, warnings=tuple(warning for warning in summary.warnings if not says_unsent(warning)))
    trials = folder.trials()
    write_report(folder, summary)
    params = load_config(folder.path / "config.yaml").model_dump(mode="json", exclude_none=True)
    log = MlflowLog(uri, folder.path, summary.name, summary.mlflow)
    log.start(
        params,
        [comparable(trial, summary) for trial in trials if trial.number],
        next((trial.policy.layers for trial in trials if trial.number == 0), ()),
    )
    warning = log.finish(summary, _LONGEST_SECONDS)
    summary = replace(summary, mlflow=log.run, warnings=summary.warnings + ((warning,) if warning else ()))
    folder.write_summary(summary)
    return summary
