"""How the search's time and its number of trials are shared between exploring and finishing."""

from dataclasses import dataclass
from statistics import median_low

from automc.config import Config
from automc.engine.cluster._placement import RAY_TRAIN_START_SECONDS
from automc.engine.planning._history import FRONT_SIZE
from automc.engine.planning._requests import Placement
from automc.engine.planning._surrogate import TRAINING_TO_SCORING
from automc.engine.prepare._profiling import ModelProfile
from automc.engine.results._recorder import RunRecorder

ACTOR_START_SECONDS = 8.0
# Training is what turns into accuracy, so exploring gets the smaller share: up to the second, until enough is tried.
_EXPLORING_SHARES = 0.19, 0.4
_EXPLORING_SHARE_WHEN_ALL_TRAIN = 0.6
_ENOUGH_TRIALS = 50
_CLOSING_SECONDS = 6.0
_LEAST_TIMEOUT, _DEVICE_SECONDS = 45.0, 660.0


@dataclass(frozen=True)
class TimeBudget:
    config: Config
    survey: ModelProfile
    ledger: RunRecorder
    test_examples: int
    cores_here: int

    @property
    def every_trial_trains(self) -> bool:
        epochs = self.config.train.epochs
        return epochs != 0 and (epochs != "auto" or not self.survey.menu.knobs)

    @property
    def has_finish(self) -> bool:
        """A search of hyperparameters alone, for a set number of epochs, returns just what it measured."""
        epochs = self.config.train.epochs
        trains = epochs == "auto" or (epochs != 0 and bool(self.survey.menu.knobs))
        return trains and self.config.search.trials != 1

    @property
    def trials_for_the_finish(self) -> int:
        cap = self.config.search.trials
        return min(1 + cap // 12 if cap else 3, 3) if self.has_finish else 0

    @property
    def final_timing_seconds(self) -> float:
        return min(max(0.012 * self.config.search.time, 1.0), 10.0)

    @property
    def grace_seconds(self) -> float:
        """How late a trial may be before it is stopped."""
        return 0.04 * self.config.search.time

    def trials_left(self) -> float:
        cap = self.config.search.trials
        return float("inf") if cap is None else cap - len(self.ledger.standings.attempts)

    def seconds_left(self) -> float:
        """For trials: what remains once the closing measurements have their time."""
        share = sum(1 / (trial.speedup or 1.0) for trial in self.ledger.front if trial.number)
        files = 1 + share * min(FRONT_SIZE / max(len(self.ledger.front), 1), 1.3)
        each = self.test_examples * self.survey.workload.baseline.seconds_per_example / self.cores_here
        # The baseline and the best are tested whatever it takes.
        testing = min(files * each, max(0.1 * self.config.search.time, 2 * each))
        closing = _CLOSING_SECONDS + self.final_timing_seconds + testing
        return self.ledger.clock.left() - closing

    def exploring_seconds_left(self, extended: bool = False) -> float:
        left = self.seconds_left()
        if not self.has_finish:
            return left
        phases = self.ledger.clock.phases()
        explored, total = phases.get("search", 0.0), left + phases.get("search", 0.0) + phases.get("finish", 0.0)
        share = _EXPLORING_SHARE_WHEN_ALL_TRAIN if self.every_trial_trains else _EXPLORING_SHARES[extended]
        return min(ACTOR_START_SECONDS + share * total - explored, left)

    def may_explore_for(self, seconds: float, parallel: int) -> bool:
        """Trials so slow that even the larger share would not hold enough of them leave that time to training."""
        lacking = _ENOUGH_TRIALS - len(self.ledger.standings.attempts)
        extended = 0 < lacking * seconds / parallel < 1.5 * self.exploring_seconds_left(extended=True)
        return seconds <= self.exploring_seconds_left(extended)

    def finishing_seconds(self) -> float:
        """All that is left; but a search that its number of trials ends early does not then train for hours."""
        left = self.seconds_left()
        if self.config.search.trials and self.trials_left() <= self.trials_for_the_finish:
            return min(left, ACTOR_START_SECONDS + 2 * self.ledger.clock.phases().get("search", 0.0))
        return left

    def seconds_to_finish(self, placement: Placement) -> float:
        needed = 2 * (ACTOR_START_SECONDS + sum(self.overhead(placement))) if self.ledger.checkpoint else 0.0
        return max(self.seconds_left(), needed)

    def timeout(self, placement: Placement) -> float:
        """The silence after which a trial has hung."""
        config = self.config
        step = TRAINING_TO_SCORING * config.train.batch_size * self.survey.workload.baseline.seconds_per_example
        waiting = _DEVICE_SECONDS if config.target.command or config.target.resource else _LEAST_TIMEOUT
        return config.search.timeout or waiting + 10 * (sum(self.overhead(placement)) + step)

    def overhead(self, placement: Placement) -> tuple[float, float]:
        """The seconds that a trial which trains spends before its training, and after it."""
        workload = self.survey.workload
        cheap = [trial.seconds for trial in self.ledger.standings.attempts if trial.fidelity == "repaired"]
        # A repair takes about as long as ten passes over its sample.
        rest = median_low(cheap or [1 + 10 * workload.sample_size * workload.baseline.seconds_per_example])
        scoring = len(workload.subject.validation) * workload.baseline.seconds_per_example / placement.threads
        return rest + RAY_TRAIN_START_SECONDS * bool(placement.train_workers), 1.0 + rest / 2 + 0.7 * scoring
