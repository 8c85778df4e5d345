"""A run whose files are exported through ONNX, as those of every task but language modelling are."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from math import inf
from typing import Any

import torch

from automc.core import ApplyRequest, Choice, InputError, ModelFile, Origin, Policy, Range, Trial, first_line
from automc.engine._caller import logged_to
from automc.engine._run import Run
from automc.engine.cluster._target import is_connected
from automc.engine.planning import (
    ACTOR_START_SECONDS,
    BASELINE,
    Clock,
    FixedPolicyPlanner,
    ModelProfile,
    Placement,
    ProblemSize,
    TimeBudget,
    TrialHistory,
)
from automc.engine.prepare._baseline import measure_baseline
from automc.engine.prepare._cache import model_key
from automc.engine.prepare._inputs import Inputs
from automc.engine.prepare._int8 import PlainInt8, int8_request, is_plain_int8
from automc.engine.prepare._profiling import Profiler
from automc.engine.prepare._shapes import describe_timing
from automc.engine.prepare._space import (
    applied_policy,
    check_factors,
    find_structure,
    method_options,
    other_weights,
    prunes,
    searched_space,
    why_unchanged,
    with_table_bits,
)
from automc.engine.prepare._training_setup import searched_hyperparameters, set_up_training, trial_bytes
from automc.engine.results._conclusion import enough_time
from automc.engine.results._effects import choice_effects
from automc.engine.results._final_measurements import scores_on_test, time_again
from automc.engine.results._learning import Learning
from automc.engine.trial._runner import TrialRunner, failed
from automc.engine.trial._workload import InputFormat, Workload
from automc.models import save_weights
from automc.runtimes import LatencyTimer, left_float, runtime_of
from automc.search_spaces import CompressionSpace
from automc.store import RunFolder
from automc.tracking import Progress

_STRUCTURE_SHARE, _STRUCTURE_SHARE_IN_APPLY = 0.1, 0.5
"""The most that finding the structure may take of the time that is left."""
_PASSES_IN_A_REFIT, _PASSES_IN_A_LARGE_REFIT = 10, 2
# On fewer, one process with a thread for each is about as fast as a process for each.
_MANY_CORES = 8


class OnnxRun(Run):
    """Tries plain int8, and then searches widths, bits and settings."""

    def __init__(
        self,
        inputs: Inputs,
        request: ApplyRequest | None,
        folder: RunFolder,
        clock: Clock,
        timer: LatencyTimer,
        progress: Progress,
    ) -> None:
        self._inputs, self._config, self._timer = inputs, inputs.config, timer
        progress.phase("Measuring the baseline")
        self._measured, self._graph = measure_baseline(inputs, timer)
        baseline, goal = self._measured.baseline, self._measured.goal
        key = model_key(inputs, baseline)
        self._profiler = Profiler(key, clock, timer, progress)

        progress.phase("Finding what can be compressed")
        share = _STRUCTURE_SHARE_IN_APPLY if request else _STRUCTURE_SHARE
        structure = find_structure(inputs, key, request, clock.deadline(share))
        if request and not structure.complete:
            raise InputError("search.time is too short to find all that can be pruned in this model. Raise it")
        others = other_weights(self._graph, structure)
        self._applied = None
        if request:
            policy = applied_policy(self._config, request, structure, others)
            check_factors(policy, inputs.original.model)
            self._applied = with_table_bits(policy, request.bits, inputs.original.model)
        self._unchanged = why_unchanged(request, self._applied, structure) if request and self._applied else None
        self._space = CompressionSpace(structure, ())
        if request is None:
            logged = folder.trials() if folder.is_a_run() else []
            self._space = searched_space(inputs, structure, others, goal.costs, logged, folder.space_version())

        input_format = InputFormat(inputs.data.preprocessing, inputs.data.classes, inputs.files)
        self._workload = Workload(
            self._config,
            inputs.task,
            inputs.original,
            inputs.source,
            structure,
            baseline,
            input_format,
            inputs.data.disk_cache,
        )
        distils = self._config.space is not None and self._config.always_distils and not inputs.task.own_training
        labelled, examples = not self._config.data.unlabelled, len(inputs.original.train)
        self._learning = Learning(folder, [*key, inputs.task.metric], baseline.metrics.params, examples, labelled)
        history = TrialHistory(goal, baseline.hardware, self._measured.standard_error, distils, self._learning.priors())
        budget = TimeBudget(
            self._config, self._size(), history, clock, torch.get_num_threads(), bool(self._space.choices)
        )
        self._profile: ModelProfile | None = None
        super().__init__(budget, folder, progress, list(structure.layers))

    def _compress(self, earlier: Sequence[Policy]) -> None:
        self._summary.warn(*self._measured.warnings)
        self._record_baseline()
        self._quantize()
        self._retime_after_a_move()
        if self._applied:
            self._apply(self._applied)
        else:
            self._search(earlier)

    def _size(self) -> ProblemSize:
        workload, baseline = self._workload, self._workload.baseline
        passed = max(_PASSES_IN_A_REFIT * workload.sample_size, _PASSES_IN_A_LARGE_REFIT * workload.refit_size("short"))
        refit_seconds = passed * baseline.seconds_per_example
        return ProblemSize(
            train_examples=len(workload.original.train),
            validation_examples=len(workload.original.validation),
            test_examples=len(self._inputs.data.test or ()),
            augmented=workload.original.train.can_mix,
            seconds_per_example=baseline.seconds_per_example,
            # Calibrating and quantizing add about half to an export.
            trial_seconds=1 + refit_seconds + 1.5 * baseline.export_seconds,
            most_examples=(self._config.train.stop.steps or inf) * self._config.train.batch_size,
        )

    def _facts(self) -> dict[str, Any]:
        config, workload, error = self._config, self._workload, self._measured.standard_error
        return {
            "metric": workload.task.metric,
            "hardware": workload.baseline.hardware,
            "left_whole": workload.structure.left_whole if config.space else {},
            "timed": describe_timing(config, workload.original, workload.task),
            "left_float": self._left_float(),
            "standard_error": error if workload.baseline.pretrained and error else None,
            "higher_is_better": workload.task.higher_is_better,
            "out_of_100": workload.task.out_of_100,
        }

    def _record_baseline(self) -> None:
        """Records the baseline as trial 0.

        A resumed run does so again, since its folder is dropped at the end unless it is on the front.
        """
        workload, baseline, policy = self._workload, self._workload.baseline, self._space.policy({})
        if not baseline.pretrained:
            return
        trial = self._baseline_trial(policy, baseline.metrics, baseline.hardware, other_scores={})
        weights = ModelFile(save_weights(workload.original.model))
        self._recorder.record(trial, workload.artifact(baseline.file, weights, policy, workload.manifest({})))
        # From here on the file is read from the disk.
        baseline = replace(baseline, file=self._recorder.file(BASELINE))
        self._workload = replace(workload, baseline=baseline)
        self._measured = replace(self._measured, baseline=baseline)

    def _quantize(self) -> None:
        """Plain int8 comes before all that pruning needs, so that it is in hand however short the time is."""
        graph, history, started = self._graph, self._history, self._clock.spent()
        del self._graph
        if not (layers := self._int8_layers()):
            return
        self._progress.phase("Quantizing to int8")
        int8 = PlainInt8(self._workload, graph, layers, self._timer)
        self._workload = replace(self._workload, int8=int8.reference)

        request = None
        if self._applied and self._config.train.epochs == 0 and is_plain_int8(self._applied, self._workload):
            planner = FixedPolicyPlanner(self._budget, Placement(1, 1), self._applied)
            request = None if planner.finished() else planner.ask()
        elif self._needs_an_int8_trial():
            request = int8_request(self._workload, self._space, history.new_number())
        if not (request and self._workload.baseline.pretrained):
            return
        weights = self._recorder.artifact(BASELINE).weights
        try:
            trial, artifact = int8.as_trial(request, started, weights)
        except Exception as error:  # Like any trial's failure. A float model may still meet the goal.
            trial, artifact = failed(request.unfinished(started), error), None
            self._summary.warn(f"Plain int8 failed: {first_line(error)}")
        self._recorder.record(trial, artifact)

    def _needs_an_int8_trial(self) -> bool:
        """Plain int8 has a scale for each channel, so it is no candidate where the user rules that out."""
        if not self._space.plain_int8() or "channel" not in method_options(self._config, "granularity"):
            return False
        has_failed = any(trial.origin == Origin.INT8 and trial.error for trial in self._history.attempts)
        return not self._history.int8 and not has_failed and self._budget.trials_left() > 0

    def _int8_layers(self) -> set[str]:
        return (self._applied or self._space.policy(self._space.unpruned(int8=True))).int8

    def _left_float(self) -> dict[str, str]:
        """The graph is the original's, so it still has the blocks that an applied policy removes."""
        blocks = self._applied.removed_blocks if self._applied else ()
        removed = {layer for block in blocks for layer in self._workload.structure.blocks[block].layers}
        reasons = left_float(self._graph, self._int8_layers(), self._workload.baseline.spec.int8)
        inside = tuple(f"{block}." for block in blocks)
        return {name: why for name, why in reasons.items() if name not in removed and not name.startswith(inside)}

    def _search(self, earlier: Sequence[Policy]) -> None:
        budget, resumes = self._budget, self._history.checkpoint is not None
        if budget.trials_left() <= 0 and not resumes:
            return
        if budget.seconds_lacking() and not resumes:
            if all(trial.origin == Origin.INT8 for trial in self._history.attempts) and self._history.int8:
                self._summary.warn(
                    f"The time is too short to prune this model, so only plain int8 was tried. "
                    f"Pruning needs about {enough_time(budget)}."
                )
            return

        with ExitStack() as connection:
            with self._spreading_the_profiler(connection):
                self._prepare_trials(ranks=any(choice.group for choice in self._space.widths))
                self._profile = profile = self._profiler.profile(self._workload, self._space, self._history.goal)
            if self._profiler.ran_out_of_time or not self._workload.structure.complete:
                self._summary.warn(
                    "There was no time to measure every choice, so some were inferred. A longer search.time would help."
                )
            self._start_mlflow()
            if budget.has_time_for_a_phase(ray_is_running=is_connected()):
                self._progress.phase("Starting Ray")
                with logged_to(self._folder.log_path):
                    # Ray takes seconds to import, which a run without it need not wait for.
                    from automc.engine.cluster._phases import on_ray

                    with on_ray(self._workload, budget, self._recorder, self._timer) as phases:
                        phases.search(profile, earlier, trial_bytes(self._workload), self._progress)

    def _spreads_profiling(self) -> bool:
        """Whether there are cores to spread over, and enough work to be worth the workers' start."""
        workload, has_cores = self._workload, is_connected() or self._budget.cores_here >= _MANY_CORES
        seconds = len(self._space.choices) * workload.sample_size * workload.baseline.seconds_per_example
        return has_cores and seconds > ACTOR_START_SECONDS

    @contextmanager
    def _spreading_the_profiler(self, connection: ExitStack) -> Iterator[None]:
        """Profiles on Ray's workers, where that is faster.

        Ray then stays connected, for the trials, until `connection` closes.
        """
        if not self._spreads_profiling():
            yield
            return
        self._progress.phase("Starting Ray")
        connection.enter_context(logged_to(self._folder.log_path))
        from automc.engine.cluster._connection import connect
        from automc.engine.cluster._ray_pool import RayPool

        connection.enter_context(connect(self._config.cluster.address))
        self._profiler.pool = pool = RayPool(self._timer, self._config.target, trial_bytes(self._workload))
        with closing(pool):
            yield

    def _apply(self, policy: Policy) -> None:
        budget, here = self._budget, Placement(1, self._budget.cores_here)
        planner = FixedPolicyPlanner(budget, here, policy)
        if planner.finished():
            return
        self._prepare_trials(ranks=prunes(policy, self._workload.structure))
        self._start_mlflow()
        self._clock.enter("finish")
        self._progress.phase("Applying the policy")
        with logged_to(self._folder.log_path):
            if self._config.train.epochs == 0:
                # Ray would take longer to start than this takes.
                *_, report = TrialRunner(self._workload, here, self._timer).run(self._recorder.assign(planner.ask()))
                self._recorder.record(report.trial, report.artifact)
            elif budget.has_time_for_a_phase(ray_is_running=False):
                from automc.engine.cluster._phases import on_ray

                with on_ray(self._workload, budget, self._recorder, self._timer) as phases:
                    phases.apply(policy)

    def _prepare_trials(self, ranks: bool) -> None:
        rankings = self._profiler.rankings(self._workload) if ranks else {}
        if self._config.train.epochs != 0:
            self._progress.phase("Preparing to train")
        training = set_up_training(self._inputs, self._workload, self._int8_layers(), self._earlier_rates())
        self._workload = replace(self._workload, rankings=rankings, training=training)

    def _earlier_rates(self) -> list[float]:
        """The learning rates that this run's trials were given, where the config leaves the rate to automc."""
        if self._config.train.lr is not None:
            return []
        history = self._history
        trials = [*history.attempts, *([history.checkpoint.trial] if history.checkpoint else [])]
        return [float(trial.point["train.lr"]) for trial in trials if "train.lr" in trial.point]

    def _time_again(self) -> None:
        original, batch_size = self._workload.original, self._config.target.batch_size

        def batch(trial: Trial) -> Any:
            return original.resized(trial.policy.overrides).timed_for_report(batch_size)

        time_again(self._recorder, self._budget, self._timer, batch, self._history.kept)

    def _describe_the_best(self) -> None:
        best, test = self._history.best, self._inputs.data.test
        assert best
        self._summary.publish(
            cpu_fallback=runtime_of(self._config.target).cpu_fallback(self._recorder.file(best.number))
        )
        if test:
            self._progress.phase("Scoring on the test set")
            self._summary.test_scores = scores_on_test(self._workload, self._recorder, self._budget, test)
        if self._profile:
            self._summary.publish(effects=choice_effects(self._profile, best.policy, self._history.goal.costs[0]))
            self._learning.save(self._profile, self._budget)

    def _why_unchanged(self) -> str | None:
        return self._unchanged

    def _hyperparameters(self) -> tuple[Choice | Range, ...]:
        return searched_hyperparameters(self._workload)
