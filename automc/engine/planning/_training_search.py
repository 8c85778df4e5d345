"""Plans the short fine-tunes, which tune the training's hyperparameters."""

from dataclasses import replace
from math import inf, log, log1p

from automc.controllers import SOLVER, is_screened
from automc.core import LEAST_DIVERGENCE, Choice, Point, Range, Space, Trial, Verdict
from automc.engine.planning._hyperparameters import allows, defaults
from automc.engine.planning._profile import ModelProfile
from automc.engine.planning._requests import Placement
from automc.engine.planning._study import Study
from automc.engine.planning._time_budget import TimeBudget
from automc.engine.planning._training_model import TrainingModel

# Many take this share of the exploring, where time is cheap: training saturates, or most cores could not speed it up.
_FEWEST_OF_MANY, _MANY, _MOST, _SHARE_OF_MANY = 8, 16, 48, 0.6
# Otherwise there is one; or a few, which take this share, if the config asks for a search of the training.
_FEW, _SHARE_OF_FEW = 4, 0.28
_USEFUL_STEPS = 100
# Of the exploring's wall-clock time, for one.
_LONGEST_SHARE = 0.2
_TRIALS_FOR_ONE = 4
_PROPOSALS_TO_SCREEN = 6
# What suits a short fine-tune need not suit a long one, so a smaller predicted gain leaves the defaults.
_LEAST_GAIN = 0.05
# Each has its default in the middle. The labels' weight is left out: it trades divergence for score.
_TEMPERATURE = Range("methods.temperature", 1.0, 16.0, log=True)
_FEATURE_WEIGHT = Range("methods.feature_weight", 0.2, 5.0, log=True)
_WIDER_RATES = 3.0
# Equal times give unequal numbers of examples on a busy machine. Divergence falls as about this power of them.
_POWER_OF_EXAMPLES = 0.2
_CHANGING_THE_SPEED = ("train.batch_size", "train.optimizer", "methods.distill")


class TrainingSearch:
    """The short fine-tunes all train one policy for one time, so that only their hyperparameters differ."""

    def __init__(
        self, profile: ModelProfile, budget: TimeBudget, placement: Placement, dimensions: tuple[Choice | Range, ...]
    ) -> None:
        self._space, self._budget, self._history, self._config = profile.space, budget, budget.history, budget.config
        self._optional = profile.optional_hyperparameters
        self.count, self.seconds = self._divide_the_time(placement, dimensions)
        self.dimensions = self._widened(dimensions) if dimensions else ()
        self._study: Study | None = None
        if self.dimensions:
            space = Space(self.dimensions, defaults(self.dimensions), lambda _: 0.0)
            controller, seed = self._config.search.controller, self._config.seed
            self._study = Study(controller, space, seed, self._judge, self._comparable())

    @property
    def trials(self) -> list[Trial]:
        history = self._history
        return [each for each in history.attempts if each.fidelity == "short" and not history.is_foreign(each)]

    @property
    def policy_point(self) -> Point | None:
        """That of the first fine-tune that worked, which the others take too."""
        return next((self._policy_point(trial) for trial in self.trials if trial.metrics), None)

    def ask(self) -> Point:
        """The defaults first. Then, of several proposals by the controller, that with the lowest confidence bound."""
        model = self._model()
        if self._study is None or not self.trials:
            return defaults(self.dimensions)
        if model is None or not is_screened(self._config.search.controller):
            return self._study.ask()
        proposals = [self._study.ask() for _ in range(_PROPOSALS_TO_SCREEN)]
        losses, deviations = model(proposals)
        return proposals[(losses - deviations).argmin()]

    def tell(self, trial: Trial) -> None:
        if self._study and self._is_comparable(trial, self.policy_point):
            self._study.tell(trial)

    def best(self) -> Point:
        """Those predicted to be best, of the ones that worked. The best result by itself would be partly luck."""
        model = self._model()
        if model is None:
            return defaults(self.dimensions)
        worked = [trial for trial in self._comparable() if trial.metrics]
        points = [{each.name: trial.point[each.name] for each in self.dimensions} for trial in worked]
        (*losses, of_defaults), _ = model([*points, defaults(self.dimensions)])
        if points[0] == defaults(self.dimensions) and min(losses) > of_defaults - _LEAST_GAIN:
            return points[0]
        return points[losses.index(min(losses))]

    def _divide_the_time(self, placement: Placement, dimensions: tuple[Choice | Range, ...]) -> tuple[int, float]:
        """How many fine-tunes there are to be, and the seconds of each."""
        budget, search = self._budget, self._config.search
        wall = max(budget.exploring_seconds_left(), 1.0)
        core_seconds, overhead = wall * placement.parallel, sum(budget.overhead(placement))
        useful = overhead + max(_USEFUL_STEPS * budget.step_seconds, overhead / 2)
        count = min(int(_SHARE_OF_MANY * core_seconds / useful), max(_MANY, min(2 * placement.parallel, _MOST)))
        seconds = _SHARE_OF_MANY * core_seconds / max(count, 1)
        is_cheap = budget.training_saturates or placement.parallel > budget.useful_cores
        if count < _FEWEST_OF_MANY or not is_cheap or not dimensions:
            is_asked_for = any(each in dimensions for each in self._config.hyperparameters())
            count, seconds = _FEW if is_asked_for else 1, _SHARE_OF_FEW * core_seconds / _FEW
        if search.trials:
            count = min(count, max(search.trials // _TRIALS_FOR_ONE, 1))
        seconds = min(seconds, _LONGEST_SHARE * wall)
        is_pointless = search.controller == SOLVER or not budget.has_finish or budget.every_trial_trains
        return 0 if is_pointless or seconds < overhead else count, seconds

    def _widened(self, dimensions: tuple[Choice | Range, ...]) -> tuple[Choice | Range, ...]:
        """Where there are fine-tunes enough: with what the config leaves open, and more rates."""
        config, searched = self._config, {each.name for each in self._config.hyperparameters()}
        stated = searched | {f"methods.{key}" for key in config.methods.model_fields_set}
        distillation = [_TEMPERATURE, _FEATURE_WEIGHT] if self._space.structure.features else [_TEMPERATURE]
        offered = [*distillation, *self._optional]
        further = [each for each in offered if each.name not in stated]
        # A run goes on with the space that it began with.
        if begun := [trial for trial in self._history.attempts if trial.fidelity != "repaired"]:
            further = [each for each in offered if each.name in begun[0].point and each.name not in searched]
        if not further or not self._history.distils or not (begun or self.count >= _FEWEST_OF_MANY):
            return dimensions
        wider = (
            replace(each, low=each.low / _WIDER_RATES, high=each.high * _WIDER_RATES)
            if isinstance(each, Range) and each.name == "train.lr" and each.name not in searched
            else each
            for each in dimensions
        )
        return *wider, *further

    def _policy_point(self, trial: Trial) -> Point:
        tuned = {each.name for each in self.dimensions}
        return {name: value for name, value in trial.point.items() if name not in tuned}

    def _is_comparable(self, trial: Trial, policy_point: Point | None) -> bool:
        return self._policy_point(trial) == policy_point and all(allows(each, trial.point) for each in self.dimensions)

    def _comparable(self) -> list[Trial]:
        policy_point = self.policy_point
        return [trial for trial in self.trials if self._is_comparable(trial, policy_point)]

    def _model(self) -> TrainingModel | None:
        trials = self._comparable()
        if not self.dimensions or not any(trial.metrics for trial in trials):
            return None
        return TrainingModel(self.dimensions, [(trial.point, self._loss(trial)) for trial in trials])

    def _judge(self, trial: Trial) -> Verdict:
        return Verdict(-self._loss(trial), {})

    def _loss(self, trial: Trial) -> float:
        """The logarithm of what it still loses."""
        if not trial.metrics:
            return inf
        history, names = self._history, {each.name for each in self.dimensions}
        if not history.distils or "methods.label_weight" in names:
            points = history.drop(trial) / history.goal.point
            return log1p(points) if points > 0 else points
        loss = log(max(trial.divergence or 0.0, LEAST_DIVERGENCE))
        if names.isdisjoint(_CHANGING_THE_SPEED):
            loss += _POWER_OF_EXAMPLES * log1p(trial.examples)
        return loss
