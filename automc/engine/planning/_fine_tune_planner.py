from automc.core import Origin, Point, Trial
from automc.engine.planning._forecast import forecast
from automc.engine.planning._hyperparameters import shaping
from automc.engine.planning._profile import ModelProfile
from automc.engine.planning._requests import Placement, TrialRequest
from automc.engine.planning._surrogate import Candidate, Surrogate
from automc.engine.planning._time_budget import TimeBudget
from automc.surrogates import priors

# The share of the remaining time that a round takes, by the number of rounds that remain.
_SHARES = {3: 0.27, 2: 0.53, 1: 1.0}
# Where a setting can be changed either way, one more round, a short one, brings it nearer to the goal's bound.
_SHARES_WITH_AN_ADJUSTMENT = {4: 0.27, 3: 0.42, 2: 0.72, 1: 1.0}
_OVERHEADS_IN_A_ROUND = 4
_MOST_PARENTS = 2


class FineTunePlanner:
    """Plans the long fine-tune, in rounds, each on the candidate with the greatest expected improvement.

    A round's result corrects the surrogates, and the next prunes its model further if it can. Every round ends in a
    file that is scored and timed, so one that misses the goal costs only itself, and a safer one follows it.
    """

    def __init__(self, profile: ModelProfile, budget: TimeBudget, placement: Placement, hyperparameters: Point) -> None:
        self._profile, self._budget, self._history = profile, budget, budget.history
        self._placement, self._hyperparameters = placement, hyperparameters
        self._spare_seconds = budget.seconds_left() - budget.finishing_seconds()
        self._latest: Trial | None = None
        """The last round, whose model is at hand even if it is not on the front."""
        self._rounds_left, self._shares = self._count_rounds(), _SHARES
        if (
            self._rounds_left > 1
            and budget.trials_left() > self._rounds_left
            and any(each.reversible for each in profile.space.choices)
        ):
            self._rounds_left, self._shares = self._rounds_left + 1, _SHARES_WITH_AN_ADJUSTMENT

    def finished(self) -> bool:
        return not self._budget.allows_a_round(self._placement, self._rounds_left)

    def ask(self) -> TrialRequest:
        if self._history.checkpoint:
            return self._budget.resumed_request(self._placement, self._rounds_left == 0 and self._spare_seconds <= 1)
        before, after = self._budget.overhead(self._placement)
        left = max(self._seconds_left(), 1.2 * (before + after))
        seconds = left * self._shares[self._rounds_left] - after
        chosen = self._choose(seconds - before, left - self._rounds_left * (before + after))
        self._rounds_left -= 1
        parent = chosen.parent
        overrides = self._hyperparameters | (shaping(parent.policy.overrides) if parent else {})
        return TrialRequest(
            self._history.new_number(),
            "long",
            self._profile.space.policy(chosen.point, overrides),
            Origin.FINISH,
            overrides | chosen.point,
            parent=parent.number if parent else None,
            examples=parent.examples if parent else 0,
            seconds=seconds,
            cutoff=left - after,
            forecast=forecast(self._profile, self._budget, self._placement, chosen, seconds),
        )

    def should_continue(self, trial: Trial) -> bool:
        return True

    def tell(self, trial: Trial) -> None:
        if trial.metrics:
            self._latest = trial

    def _seconds_left(self) -> float:
        return self._budget.seconds_left() - self._spare_seconds

    def _count_rounds(self) -> int:
        budget, goal, checkpoint = self._budget, self._history.goal, self._history.checkpoint
        seconds = self._seconds_left() - (checkpoint.seconds_left if checkpoint else 0.0)
        affordable = int(seconds / (_OVERHEADS_IN_A_ROUND * sum(budget.overhead(self._placement))))
        # Without a bound on the score, a round's result could not change the next one's policy.
        trades_score = budget.compresses and (goal.custom or goal.config.max_drop is not None)
        rounds = min(max(affordable, 1) if trades_score else 1, budget.trials_for_the_finish, budget.trials_left())
        if checkpoint:
            rounds = max(min(rounds, affordable, len(_SHARES) - 1, budget.trials_left() - 1), 0)
        return int(rounds)

    def _choose(self, seconds: float, seconds_in_all: float) -> Candidate:
        """The best candidate for all the time that is left, or the best step towards it for this round's."""
        best = self._history.best
        if not self._budget.compresses:
            return Candidate({}, best if best and best.examples else None)
        cores = self._placement.cores**priors.THREAD_SCALING_POWER
        surrogate = Surrogate(self._profile, self._budget.size, self._history)
        core_seconds = max(seconds_in_all, 0.0) * cores

        candidates = [Candidate(point) for point in surrogate.points()]
        for parent in self._parents():
            candidates += [Candidate(point, parent) for point in surrogate.points(within=parent.point)]
        target = surrogate.choose(self._safer(candidates, surrogate, core_seconds), core_seconds, best)
        if self._rounds_left == 1:
            return target
        on_the_way = surrogate.points(within=target.parent.point if target.parent else None, around=target.point)
        steps = [Candidate(point, target.parent) for point in on_the_way]
        core_seconds = max(seconds, 0.0) * cores
        return surrogate.choose(self._safer([*steps, target], surrogate, core_seconds), core_seconds, best)

    def _parents(self) -> list[Trial]:
        """The most trained of the models at hand."""
        at_hand = {trial.number: trial for trial in (*self._history.front, self._latest) if trial and trial.examples}
        return sorted(at_hand.values(), key=lambda trial: trial.examples)[-_MOST_PARENTS:]

    def _safer(self, candidates: list[Candidate], surrogate: Surrogate, core_seconds: float) -> list[Candidate]:
        """After a round that lost too much: what is compressed less, or as much and forecast to meet the goal."""
        history, allowed = self._history, self._history.goal.config.max_drop
        rounds = [trial for trial in history.attempts if trial.fidelity == "long" and trial.metrics]
        if allowed is None or not rounds or rounds[-1].met or history.drop(rounds[-1]) <= allowed:
            return candidates
        missed = surrogate.lasting_divergence(rounds[-1].point)

        def is_safer(candidate: Candidate) -> bool:
            divergence = surrogate.lasting_divergence(candidate.point)
            if divergence == missed:
                return history.goal.drop(surrogate.score(candidate, core_seconds)) <= allowed
            return divergence < missed

        safest = min(candidates, key=lambda candidate: surrogate.lasting_divergence(candidate.point))
        return list(filter(is_safer, candidates)) or [safest]
