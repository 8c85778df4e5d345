from dataclasses import dataclass
from statistics import median_low

from automc.config import Config
from automc.engine.planning._clock import Clock
from automc.engine.planning._history import BASELINE, FRONT_SIZE, TrialHistory
from automc.engine.planning._profile import ProblemSize
from automc.engine.planning._requests import Placement, TrialRequest
from automc.surrogates import priors

RAY_START_SECONDS, ACTOR_START_SECONDS = 5.0, 8.0
# Mostly imports, in Ray Train's controller and then in its workers.
_RAY_TRAIN_START_SECONDS = 25.0
_CLOSING_SECONDS = 6.0

# Training is what turns into accuracy, so exploring gets the smaller share, or the extended one until enough is tried.
_EXPLORING_SHARE, _EXTENDED_SHARE = 0.19, 0.4
_EXPLORING_SHARE_WHEN_ALL_TRAIN = 0.6
_MOST_ROUNDS, _TRIALS_FOR_A_ROUND = 3, 12
# Where training saturates, short rounds lose little, and each brings the model nearer to the goal's bound.
_MOST_SATURATED_ROUNDS = 7
# So they do past this many examples, since a compressed model's capacity then limits it more than its training does.
_EXAMPLES_IN_A_ROUND, _MOST_LONG_ROUNDS = 90_000, 5
_EXAMPLES_IN_A_ROUND_IN_FEW_BITS = 3 * priors.USEFUL_EXAMPLES_IN_FEW_BITS
_OVERHEADS_IN_A_ROUND = 4
# The share of the time that profiling leaves, and the trials that must then fit for pruning to be worth starting.
_SHARE_AFTER_PROFILING, _FEWEST_TRIALS = 0.75, 2
# The part of a training step that more cores do not shorten, since Python dispatches its operations one by one.
_SERIAL_SECONDS, _FEWEST_CORES_FOR_A_ROUND = 0.015, 4
# Training that goes this many times through its useful passes gains little from more time.
_SATURATED = 4
_LEAST_TIMEOUT, _DEVICE_TIMEOUT = 45.0, 660.0


@dataclass(frozen=True)
class TimeBudget:
    """How the search's time and its number of trials are shared between exploring and the long fine-tune."""

    config: Config
    size: ProblemSize
    history: TrialHistory
    clock: Clock
    cores_here: int
    compresses: bool
    """Whether there is any compression to choose."""

    @property
    def every_trial_trains(self) -> bool:
        epochs = self.config.train.epochs
        return epochs != 0 and (epochs != "auto" or not self.compresses)

    @property
    def has_finish(self) -> bool:
        """A search of hyperparameters alone, for a set number of epochs, returns just what it measured."""
        epochs = self.config.train.epochs
        trains = epochs == "auto" or (epochs != 0 and self.compresses)
        return trains and self.config.search.trials != 1

    @property
    def trades_score(self) -> bool:
        """Whether the goal gives up score for cost, so that a round's result can change the next one's policy."""
        goal = self.history.goal
        return self.compresses and (goal.custom is not None or goal.config.max_drop is not None)

    @property
    def trials_for_the_finish(self) -> int:
        if not self.has_finish:
            return 0
        if cap := self.config.search.trials:
            return min(1 + cap // _TRIALS_FOR_A_ROUND, _MOST_ROUNDS)
        return _MOST_SATURATED_ROUNDS if self.training_saturates else _MOST_ROUNDS

    @property
    def final_timing_seconds(self) -> float:
        return min(max(0.012 * self.config.search.time, 1.0), 10.0)

    @property
    def grace_seconds(self) -> float:
        """How late a trial may be before it is stopped."""
        return 0.04 * self.config.search.time

    @property
    def step_seconds(self) -> float:
        """An estimate for a training step of the unpruned model, on one core."""
        return priors.TRAINING_TO_SCORING * self.config.train.batch_size * self.size.seconds_per_example

    @property
    def useful_cores(self) -> int:
        """Those on which one fine-tune reaches two thirds of the speed that any number would give it."""
        return max(round(2 * self.step_seconds / _SERIAL_SECONDS), _FEWEST_CORES_FOR_A_ROUND)

    @property
    def training_saturates(self) -> bool:
        """Whether the time holds so many passes over the data that exploring takes little from the result."""
        steps = _SATURATED * self.size.useful_examples / self.config.train.batch_size
        return steps * self.step_seconds < self.config.search.time

    def training_cores(self, placement: Placement) -> float:
        """What a core's throughput is multiplied by, for the long fine-tune."""
        if any(trial.fidelity == "long" and trial.throughput for trial in self.history.attempts):
            # Its own throughput, which is by the core, has the cost of sharing the work in it already.
            return placement.cores
        serial = 0.0 if placement.gpus else _SERIAL_SECONDS / max(self.step_seconds, _SERIAL_SECONDS)
        return min(placement.cores**priors.THREAD_SCALING_POWER, 1 / (serial + (1 - serial) / placement.cores))

    def trials_left(self) -> float:
        cap = self.config.search.trials
        return float("inf") if cap is None else cap - len(self.history.attempts)

    def seconds_left(self) -> float:
        """For trials: what remains once the final measurements have their time."""
        front = self.history.front
        compressed = sum(1 / (trial.speedup or 1.0) for trial in front if trial.number != BASELINE)
        baselines = 1 + compressed * min(FRONT_SIZE / max(len(front), 1), 1.3)
        each = self.size.test_examples * self.size.seconds_per_example / self.cores_here
        # The baseline and the best are tested whatever it takes.
        testing = min(baselines * each, max(0.1 * self.config.search.time, 2 * each))
        return self.clock.left() - _CLOSING_SECONDS - self.final_timing_seconds - testing - self.size.closing_seconds

    def seconds_lacking(self) -> float:
        """How much more time it would take to profile the model, start Ray and run a few trials, if any."""
        before, after = self.overhead(Placement(1, 1))
        needed = RAY_START_SECONDS + ACTOR_START_SECONDS + _FEWEST_TRIALS * before + after
        return max(needed / _SHARE_AFTER_PROFILING - self.seconds_left(), 0.0)

    def has_time_for_a_phase(self, ray_is_running: bool) -> bool:
        """A checkpoint is made into a model however late it is."""
        starting = ACTOR_START_SECONDS if ray_is_running else RAY_START_SECONDS + ACTOR_START_SECONDS
        return self.history.checkpoint is not None or self.seconds_left() > starting

    def exploring_seconds_left(self, extended: bool = False) -> float:
        left = self.seconds_left()
        if not self.has_finish:
            return left
        if self.every_trial_trains:
            share = _EXPLORING_SHARE_WHEN_ALL_TRAIN
        else:
            share = _EXTENDED_SHARE if extended or self.training_saturates else _EXPLORING_SHARE
        phases = self.clock.phases()
        explored, finishing = phases.get("search", 0.0), phases.get("finish", 0.0)
        return min(ACTOR_START_SECONDS + share * (left + explored + finishing) - explored, left)

    def may_explore_for(self, seconds: float, parallel: int, wanted: int) -> bool:
        """Trials so slow that even the extended share would not hold `wanted` of them leave that time to training."""
        lacking = wanted - len(self.history.attempts)
        extended = 0 < lacking * seconds / parallel < 1.5 * self.exploring_seconds_left(extended=True)
        return seconds <= self.exploring_seconds_left(extended)

    def finishing_seconds(self) -> float:
        """All that is left; but a search that its number of trials ends early does not then train for hours."""
        left = self.seconds_left()
        if self.config.search.trials and self.trials_left() <= self.trials_for_the_finish:
            return min(left, ACTOR_START_SECONDS + 2 * self.clock.phases().get("search", 0.0))
        return left

    def affordable_rounds(self, placement: Placement) -> int:
        """Those that would spend most of their time on training, once any checkpoint has had its time."""
        checkpoint = self.history.checkpoint
        seconds = self.finishing_seconds() - (checkpoint.seconds_left if checkpoint else 0.0)
        return int(seconds / (_OVERHEADS_IN_A_ROUND * sum(self.overhead(placement))))

    def useful_rounds(self, placement: Placement, in_few_bits: bool) -> int:
        """The most that are worth having, as each corrects the last. Rivals give a round several tries already."""
        if self.config.search.trials or not self.has_finish or placement.parallel > 1:
            return self.trials_for_the_finish
        steps = self.finishing_seconds() * self.training_cores(placement) / self.step_seconds
        each = _EXAMPLES_IN_A_ROUND_IN_FEW_BITS if in_few_bits else _EXAMPLES_IN_A_ROUND
        long_rounds = int(steps * self.config.train.batch_size / each)
        return max(self.trials_for_the_finish, min(long_rounds, _MOST_LONG_ROUNDS))

    def allows_a_round(self, placement: Placement, rounds_left: int) -> bool:
        """Whether the long fine-tune may go on. A checkpoint always may."""
        has_time = self.seconds_left() >= 1.2 * sum(self.overhead(placement))
        return self.history.checkpoint is not None or (rounds_left > 0 and self.trials_left() > 0 and has_time)

    def seconds_to_finish(self, placement: Placement) -> float:
        if self.history.checkpoint is None:
            return max(self.seconds_left(), 0.0)
        return max(self.seconds_left(), 2 * (ACTOR_START_SECONDS + sum(self.overhead(placement))))

    def timeout(self, placement: Placement) -> float:
        """The silence after which a trial has hung."""
        config = self.config
        waiting = _DEVICE_TIMEOUT if config.target.command or config.target.resource else _LEAST_TIMEOUT
        return config.search.timeout or waiting + 10 * (sum(self.overhead(placement)) + self.step_seconds)

    def untrained_trial_seconds(self) -> float:
        untrained = [trial for trial in self.history.attempts if trial.fidelity == "repaired"]
        # Plain int8 needs no refit and no export, so it says little of the others.
        return median_low([trial.seconds for trial in untrained if not trial.is_reference] or [self.size.trial_seconds])

    def overhead(self, placement: Placement) -> tuple[float, float]:
        """The seconds that a trial which trains spends before its training, and after it."""
        untrained = self.untrained_trial_seconds()
        starting = _RAY_TRAIN_START_SECONDS if placement.train_workers else 0.0
        scoring = self.size.validation_examples * self.size.seconds_per_example / placement.threads
        return untrained + starting, 1.0 + untrained / 2 + priors.SCORING_A_COMPRESSED_FILE * scoring

    def resumed_request(self, placement: Placement, all_the_time: bool, epochs: float | None = None) -> TrialRequest:
        """Goes on with the history's checkpoint, for the time that it had left or for all that there is."""
        checkpoint, number = self.history.take_checkpoint()
        before, after = self.overhead(placement)
        left = self.seconds_left() - after
        seconds = left if all_the_time else min(checkpoint.seconds_left + before, left)
        return TrialRequest.resuming(checkpoint, number, seconds, left, epochs)
