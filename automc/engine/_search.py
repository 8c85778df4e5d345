"""The whole command: load and check, run the search or apply the policy, and report."""

from contextlib import nullcontext
from hashlib import sha256

from automc.config import Config, SpaceConfig, dump_config
from automc.controllers import check_controller
from automc.core import LANGUAGE_MODEL, ApplyRequest, InputError, Policy, Summary, UserObjects, to_json
from automc.engine._gguf_run import GgufRun
from automc.engine._onnx_run import OnnxRun
from automc.engine._run import Run
from automc.engine.cluster._storage import open_storage
from automc.engine.cluster._target import reaching_the_target
from automc.engine.planning import Clock
from automc.engine.prepare._inputs import load_inputs
from automc.engine.prepare._pretraining import pretrain
from automc.engine.prepare._width_folding import with_settled_folding
from automc.engine.prepare.language._inputs import LanguageInputs, load_language_inputs
from automc.engine.prepare.language._settings import with_language_defaults
from automc.engine.service._interruptions import naming_a_full_disk, stopping_on_request
from automc.models import save_weights
from automc.store import RunFolder, read_artifact
from automc.tracking import MlflowLog, Progress, send_unsent


def run_search(
    config: Config, started: float, given: UserObjects = UserObjects(), request: ApplyRequest | None = None
) -> Summary:
    """Runs or resumes a search, or with a `request` applies that one policy.

    `started` is when the command began, on the monotonic clock.
    """
    if request:
        config = config.fixed(request.policy.overrides).model_copy(update={"space": config.space or SpaceConfig()})
    config = with_settled_folding(with_language_defaults(config, given))
    folder, clock = RunFolder(config.output), Clock(config.search.time, started)
    progress = Progress(config.search.time, clock.spent, config.output)
    with naming_a_full_disk(), folder.hold(create=config.pretrain is not None), stopping_on_request(folder), progress:
        summary = _run_or_resume(config, given, request, folder, clock, progress)
    progress.close(summary)
    return summary


def _run_or_resume(
    config: Config,
    given: UserObjects,
    request: ApplyRequest | None,
    folder: RunFolder,
    clock: Clock,
    progress: Progress,
) -> Summary:
    before = folder.summary() if folder.is_a_run() and folder.trials() else None
    finished = before is not None and _is_finished(before, config)
    earlier = [] if finished else _check_plan(config)
    uri, experiment, mlflow = config.tracking.uri, config.tracking.experiment, None
    if not finished:
        # MLflow's worker starts up while the model loads.
        mlflow = MlflowLog(uri, config.output, config.name, before.mlflow if before else None, experiment)
    with mlflow or nullcontext(), reaching_the_target(config, not finished, progress.phase) as timer:
        progress.phase("Loading the model and the data")
        inputs = (load_language_inputs if config.task == LANGUAGE_MODEL else load_inputs)(config, given)
        identity = inputs.identity | ({"policy": sha256(to_json(request)).hexdigest()} if request else {})
        if mlflow is None:
            assert before
            with folder.claim(identity):
                folder.restore_best(before)
                summary = send_unsent(folder, uri, experiment)
            assert summary
            return summary

        folder.check_identity(identity)
        saved = folder.pretrained(identity) if config.pretrain else None
        # Making the run may still refuse the input, so it comes before anything is written.
        run: Run
        pretrained = None
        if isinstance(inputs, LanguageInputs):
            run = GgufRun(inputs, request, folder, clock, timer, progress)
        else:
            if config.pretrain:
                progress.phase("Training the baseline")
                inputs = pretrain(inputs, saved, clock.left())
                pretrained = None if saved else inputs.original.model
            run = OnnxRun(inputs, request, folder, clock, timer, progress)
        with folder.claim(identity):
            # An interrupted `apply` that has kept none of its training has all of its time again.
            if before and (not request or before.trials.completed or folder.checkpoint()):
                clock.resume(before.seconds, before.phases)
            if pretrained is not None:
                folder.save_pretrained(save_weights(pretrained))
            folder.write_text("config.yaml", dump_config(inputs.config))
            return run.execute(earlier, mlflow)


def _is_finished(summary: Summary, config: Config) -> bool:
    search, trials = config.search, summary.budget_trials
    more_trials = trials is not None and (search.trials is None or search.trials > trials)
    return summary.status in ("met", "unmet") and search.time <= summary.budget_seconds and not more_trials


def _check_plan(config: Config) -> list[Policy]:
    """Refuses what cannot be run. Returns the policies of `search.start_from`, the best first."""
    with open_storage(config.cluster.storage, config.output / "probe"):
        pass
    check_controller(config.search.controller)
    path = config.search.start_from
    if path is None:
        return []
    summary = RunFolder(path).summary() if path.is_dir() else None
    if summary is None or summary.best is None:
        raise InputError(f"search.start_from: {path} is not the folder of a search that has a result")
    return [read_artifact(path / entry.path).policy for entry in (summary.best, *summary.front)]
