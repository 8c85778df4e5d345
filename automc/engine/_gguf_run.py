"""A run that gives a language model's GGUF files."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

import torch

from automc.core import F16, GGML_TYPES, ApplyRequest, AutomcError, Origin, Policy, Trial, first_line
from automc.data import DiskCache, available_memory
from automc.engine._caller import logged_to
from automc.engine._run import Run
from automc.engine.planning import (
    BASELINE,
    Clock,
    FixedPolicyPlanner,
    Placement,
    ProblemSize,
    TimeBudget,
    TrialHistory,
    TypeProfile,
    TypeSurrogate,
    will_train,
)
from automc.engine.prepare.language._baseline import (
    as_the_original,
    measure_language_baseline,
    original_decoder,
    scored_text,
)
from automc.engine.prepare.language._calibration import Calibration, Job, JobRunner, run_job
from automc.engine.prepare.language._inputs import LanguageInputs
from automc.engine.prepare.language._preset import preset_trial
from automc.engine.prepare.language._resources import Speed, job_bytes, require_room
from automc.engine.prepare.language._type_latency import measure_rates
from automc.engine.results._effects import type_effects
from automc.engine.results._final_measurements import time_again, time_prompts
from automc.engine.trial._runner import failed
from automc.engine.trial.language._runner import LanguageTrialRunner
from automc.policies.gguf import QuantizedMatrix
from automc.runtimes import PROMPT_TOKENS, LatencyTimer, timed_tokens
from automc.runtimes.gguf import nearest_preset
from automc.store import RunFolder
from automc.tracking import Progress

_USUAL_BITS, _ENOUGH_TYPES = 4.75, 4
_TABLE_SHARE, _LONGEST_TABLE_SECONDS, _TABLE_TOKENS = 0.02, 15.0, 5000
# Writing a file, sending it and opening it, in tokens that could be scored meanwhile; and the final timing's prompts.
_TRIAL_TOKENS, _CLOSING_TOKENS = 1500, 40 * PROMPT_TOKENS


class GgufRun(Run):
    """Quantizes every matrix to each of its types, and then searches among them."""

    def __init__(
        self,
        inputs: LanguageInputs,
        request: ApplyRequest | None,
        folder: RunFolder,
        clock: Clock,
        timer: LatencyTimer,
        progress: Progress,
    ) -> None:
        config, text = inputs.config, inputs.text
        self._inputs, self._timer, self._space = inputs, timer, inputs.space
        self._bits = request.bits if request else None
        self._applied = self._space.requested(request) if request else None
        self._decoder = original_decoder(inputs)
        require_room(config, self._decoder, text.train.shape[1], searches=request is None)
        self._speed = Speed.measure(self._decoder)
        if folder.identity() is None:
            self._speed.require_time(config, clock.left())

        progress.phase("Measuring the baseline")
        self._baseline = baseline = measure_language_baseline(inputs, self._decoder, timer)
        self._workload = baseline.workload
        self._error = baseline.scores.standard_errors.get(self._workload.task.metric)
        self._profile: TypeProfile | None = None
        token_seconds = baseline.window_seconds / text.validation.shape[1]
        size = ProblemSize(
            train_examples=len(text.train),
            validation_examples=len(text.validation),
            test_examples=0 if text.test is None else len(text.test),
            augmented=False,
            seconds_per_example=baseline.window_seconds,
            trial_seconds=1 + token_seconds * (text.validation.numel() + _TRIAL_TOKENS),
            closing_seconds=token_seconds * _CLOSING_TOKENS,
        )
        history = TrialHistory(baseline.goal, timer.hardware(), self._error or 0.0, distils=False)
        budget = TimeBudget(config, size, history, clock, torch.get_num_threads(), compresses=True)
        super().__init__(budget, folder, progress, list(self._space.options))

    def _facts(self) -> dict[str, Any]:
        threads = self._config.target.threads
        return {
            "metric": self._workload.task.metric,
            "hardware": self._workload.baseline.hardware,
            "timed": f"one generated token, on {threads} thread{'s' if threads > 1 else ''}",
            "left_float": self._space.left_float,
            "standard_error": self._error or None,
            "higher_is_better": False,
            "out_of_100": False,
        }

    def _compress(self, earlier: Sequence[Policy]) -> None:
        self._summary.warn(*self._inputs.warnings, *self._wider_than_asked())
        self._record_baseline()
        self._retime_after_a_move()
        config, budget = self._config, self._budget
        self._calibration = Calibration(self._workload, self._decoder, self._speed, budget.seconds_left())
        if self._applied:
            policy, here = self._space.policy(self._applied), Placement(1, budget.cores_here)
            planner = FixedPolicyPlanner(budget, here, policy)
            if planner.finished():
                return
            if config.train.epochs == 0 and not config.cluster.address:
                # Ray would add only its start-up, and a copy of the file.
                self._prepare(self._run_here)
                self._enter_applying()
                runner = LanguageTrialRunner(self._workload, here, self._timer)
                *_, report = runner.run(self._recorder.assign(planner.ask()))
                self._recorder.record(report.trial, report.artifact)
                return
        elif budget.trials_left() <= 0 and not self._history.checkpoint:
            return

        self._progress.phase("Starting Ray")
        with logged_to(self._folder.log_path):
            from automc.engine.cluster._connection import connect
            from automc.engine.cluster._jobs import spread_jobs
            from automc.engine.cluster._phases import on_ray

            with connect(config.cluster.address):
                self._prepare(partial(spread_jobs, run_job, config, job_bytes(self._space.layout)))
                with on_ray(self._workload, budget, self._recorder, self._timer) as phases:
                    if self._profile:
                        phases.search_types(self._profile, earlier, self._trial_bytes(), self._progress)
                    else:
                        self._enter_applying()
                        phases.apply(policy)

    def _enter_applying(self) -> None:
        self._clock.enter("finish")
        self._progress.phase("Applying the policy")

    def _wider_than_asked(self) -> list[str]:
        types = self._applied or {}
        wider = [name for name in types if types[name] != F16 and GGML_TYPES[types[name]].bits > (self._bits or 8)]
        if not wider:
            return []
        return [
            f"{len(wider)} of {len(types)} matrices take more than {self._bits} bits, such as {wider[0]} in "
            f"{types[wider[0]]}: ggml has no such type for rows of their length."
        ]

    def _record_baseline(self) -> None:
        """Records the baseline as trial 0.

        A resumed run does so again, since its folder is dropped at the end unless it is on the front.
        """
        workload, baseline, policy = self._workload, self._baseline, self._space.policy(self._space.untouched())
        other_scores = {name: value for name, value in baseline.scores.values.items() if name != workload.task.metric}
        trial = self._baseline_trial(policy, workload.baseline.metrics, workload.baseline.hardware, other_scores)
        self._recorder.record(trial, workload.artifact(baseline.file, policy))
        self._baseline = replace(baseline, file=self._recorder.file(BASELINE))

    def _run_here(self, jobs: Iterable[Job]) -> Iterable[list[QuantizedMatrix]]:
        return (run_job(job, self._config, self._decoder.device) for job in jobs)

    def _prepare(self, run: JobRunner) -> None:
        """All that comes before the trials: the quantized matrices, the profile, and llama.cpp's own preset."""
        self._progress.phase("Calibrating, and quantizing each block")
        log = self._folder.tensor_log()
        offered = {name: (each,) for name, each in self._applied.items()} if self._applied else self._shortlists()
        # The teacher is read from the same file.
        teacher = (F16,) if self._config.train.epochs != 0 else ()
        wanted = {name: (*offered.get(name, ()), *teacher) for name in self._space.options}
        self._calibration.fill(log, wanted, run, self._progress.step)
        self._workload = replace(self._workload, disk_cache=DiskCache(str(log.path), log.size), matrices=log.matrices)

        if self._applied:
            # A file's size is counted, so it needs no sensitivities and no timings.
            profile = TypeProfile(self._space, {}, {}, {}, self._history.goal.baseline, self._workload.task.metric)
            types = self._applied
        else:
            sensitivities = {
                name: {each: log.matrices[name][each].sensitivity for each in options if each in log.matrices[name]}
                for name, options in self._space.options.items()
            }
            self._profile = profile = self._new_profile(sensitivities, log.removals)
            types = TypeSurrogate(profile, self._history, will_train(self._budget)).best({})
        self._try_a_preset(round(profile.cost(types, "size_bytes")))
        del self._calibration
        torch.cuda.empty_cache()
        self._start_mlflow()

    def _shortlists(self) -> dict[str, tuple[str, ...]]:
        goal, space, bits = self._history.goal, self._space, _USUAL_BITS
        if limit := goal.limits.get("size"):
            bits = 16 + 8 * (limit - goal.baseline.size_bytes) / space.weights()
        count, for_speed = self._calibration.affordable_types(), "latency_ms" in goal.costs
        return {name: space.shortlist(name, count, bits, for_speed) for name in space.options}

    def _new_profile(self, sensitivities: dict[str, dict[str, float]], removals: dict[str, float]) -> TypeProfile:
        goal, rates, made = self._history.goal, {}, max(map(len, sensitivities.values()))
        if made < min(_ENOUGH_TYPES, max(map(len, self._space.options.values()))):
            self._summary.warn(f"There was time for only {made} types of each matrix. A longer search.time adds more.")
        if "latency_ms" in goal.costs:
            self._progress.phase("Timing each type")
            enough = min(_TABLE_TOKENS * goal.baseline.latency_ms / 1000, _LONGEST_TABLE_SECONDS)
            seconds = min(_TABLE_SHARE * self._clock.left(), enough)
            options = {name: tuple(each) for name, each in sensitivities.items()}
            rates = measure_rates(self._workload.format, options, self._timer, seconds)
        return TypeProfile(self._space, sensitivities, removals, rates, goal.baseline, self._workload.task.metric)

    def _trial_bytes(self) -> int:
        return job_bytes(self._space.layout) + self._baseline.file.size_bytes

    def _try_a_preset(self, size: int) -> None:
        """A preset knows nothing of the user's limits on the space, so it is no candidate where there are any."""
        config, workload, history, started = self._config, self._workload, self._history, monotonic()
        assert config.space
        is_limited = config.space.exclude or config.space.bits != "auto"
        if is_limited or self._budget.trials_left() <= 1 or any(trial.is_reference for trial in history.attempts):
            return
        original, threads = self._baseline.file, self._budget.cores_here
        preset = nearest_preset(original, size)
        self._progress.phase(f"Making llama.cpp's own {preset}")
        trial = Trial(history.new_number(), "stopped", "repaired", Policy(), {"preset": preset}, Origin.PRESET)
        trial, artifact = replace(trial, started=self._clock.spent()), None
        energies = self._calibration.statistics.input_energies
        try:
            trial, artifact = preset_trial(trial, workload, original, energies, self._timer, threads)
        except (AutomcError, KeyError) as error:  # A later llama.cpp may use a type that is not known here.
            trial = failed(trial, error)
            self._summary.warn(f"llama.cpp's own {preset} failed: {first_line(error)}")
        self._recorder.record(replace(trial, seconds=monotonic() - started), artifact)

    def _time_again(self) -> None:
        recorder, kept = self._recorder, sorted(self._history.kept - {BASELINE})
        sizes = [recorder.file(number).size_bytes for number in (BASELINE, *kept)]
        # Files that do not fit in memory together are each timed beside the baseline.
        for numbers in [kept] if sum(sizes) < available_memory() / 2 else [[number] for number in kept]:
            time_again(recorder, self._budget, self._timer, lambda _: timed_tokens(), numbers)

    def _describe_the_best(self) -> None:
        workload, history, test = self._workload, self._history, self._inputs.text.test
        assert history.best
        named = list(dict.fromkeys([BASELINE, *(trial.number for trial in (history.best, history.int8) if trial)]))
        if not self._config.target.command:
            self._summary.prompt_speeds = time_prompts(self._recorder, self._timer, named)
        if test is not None:
            self._progress.phase("Scoring on the test text")
            text, cores = scored_text(self._decoder, test), self._budget.cores_here
            for number in dict.fromkeys([*named, *(trial.number for trial in history.front)]):
                if number in named or len(test) * self._baseline.window_seconds < self._clock.left():
                    scores = workload.scores(self._recorder.file(number), cores, text)
                    scores = as_the_original(scores) if number == BASELINE else scores
                    self._summary.test_scores[number] = scores.values[workload.task.metric]
        if self._profile and not history.best.is_reference and history.best.number != BASELINE:
            self._summary.publish(effects=type_effects(self._profile, history.best.policy, history.goal.costs[0]))

    def _why_unchanged(self) -> str | None:
        if self._applied == self._space.untouched():
            return "Nothing was compressed: every matrix stays in F16. Give --bits from 2 to 8."
        return None
