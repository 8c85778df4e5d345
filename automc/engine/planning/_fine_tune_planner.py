from dataclasses import replace

from automc.core import Origin, Point, Range, Trial
from automc.engine.planning._forecast import forecast
from automc.engine.planning._hyperparameters import shaping
from automc.engine.planning._profile import ModelProfile
from automc.engine.planning._requests import Placement, TrialRequest
from automc.engine.planning._rivals import other_policies, other_rates
from automc.engine.planning._surrogate import Candidate, Surrogate
from automc.engine.planning._time_budget import TimeBudget

# The share of the remaining time that a round takes, by the number of rounds that remain.
_SHARES = {3: 0.27, 2: 0.53, 1: 1.0}
# Where a setting can be changed either way, one more round, a short one, brings it nearer to the goal's bound.
_SHARES_WITH_AN_ADJUSTMENT = {4: 0.27, 3: 0.42, 2: 0.72, 1: 1.0}
# Any earlier round takes this share of an even split.
_SHARE_OF_AN_EARLY_ROUND = 0.8
_MOST_PARENTS, _MOST_RIVALS, _MOST_TRIES = 2, 15, 2
# Another learning rate is kept if it leaves less than this share of the divergence, which chance seldom does.
_CLEARLY_BETTER = 0.96


class FineTunePlanner:
    """Plans the long fine-tune, in rounds, each on the candidate with the greatest expected improvement.

    A round's result corrects the surrogates, and the next prunes its model further if it can. Every round ends in a
    file that is scored and timed, so one that misses the goal costs only itself, and a safer one follows it. Where
    the placement has room, a round also trains rivals: other policies, and other learning rates.
    """

    def __init__(self, profile: ModelProfile, budget: TimeBudget, placement: Placement, hyperparameters: Point) -> None:
        self._profile, self._budget, self._history = profile, budget, budget.history
        self._placement, self._hyperparameters = placement, hyperparameters
        self._spare_seconds = budget.seconds_left() - budget.finishing_seconds()
        self._latest: Trial | None = None
        """The last round, whose model is at hand even if it is not on the front."""
        self._waiting: list[TrialRequest] = []
        self._running: set[int] = set()
        self._planned_at = 0.0
        self._round: list[int] = []
        """The numbers of the last round's trials. Its own comes first."""
        self._rounds_left, self._shares = self._count_rounds(), _SHARES
        if (
            self._rounds_left > 1
            and budget.trials_left() > self._rounds_left
            and any(each.reversible for each in profile.space.choices)
        ):
            self._rounds_left, self._shares = self._rounds_left + 1, _SHARES_WITH_AN_ADJUSTMENT

    def finished(self) -> bool:
        return not (self._waiting or self._running or self._budget.allows_a_round(self._placement, self._rounds_left))

    def ask(self) -> TrialRequest | None:
        if not self._waiting and not self._running:
            self._planned_at = self._budget.clock.spent()
            self._waiting = self._next_round()
            self._round = [request.number for request in self._waiting]
        if not self._waiting:
            return None
        request = self._waiting.pop(0)
        self._running.add(request.number)
        if not request.rival:
            return request
        # However late a rival's worker starts, it ends with its round.
        return replace(request, cutoff=request.seconds - (self._budget.clock.spent() - self._planned_at))

    def should_continue(self, trial: Trial) -> bool:
        return True

    def tell(self, trial: Trial) -> None:
        self._running.discard(trial.number)
        if trial.metrics:
            self._latest = trial
            # Rivals that have not started by now are too late, and their parents may be gone.
            self._waiting = []

    def _next_round(self) -> list[TrialRequest]:
        budget = self._budget
        if self._history.checkpoint:
            return [budget.resumed_request(self._placement, self._rounds_left == 0 and self._spare_seconds <= 1)]
        before, after = budget.overhead(self._placement)
        left = max(self._seconds_left(), 1.2 * (before + after))
        seconds = left * self._shares.get(self._rounds_left, _SHARE_OF_AN_EARLY_ROUND / self._rounds_left) - after
        self._keep_the_best_rate()
        rivals = int(max(min(self._placement.parallel - 1, _MOST_RIVALS, budget.trials_left() - self._rounds_left), 0))
        rates = self._other_rates(rivals)
        surrogate = Surrogate(self._profile, budget.size, self._history) if budget.compresses else None
        chosen, *others = self._choose(
            surrogate, seconds - before, left - self._rounds_left * (before + after), rivals - len(rates)
        )
        self._rounds_left -= 1
        plans = [(each, self._hyperparameters) for each in (chosen, *others)] + [(chosen, each) for each in rates]
        own, *requests = (self._request(surrogate, *plan, seconds, left - after) for plan in plans)
        return [own, *(replace(request, rival=True) for request in requests)]

    def _request(
        self, surrogate: Surrogate | None, candidate: Candidate, hyperparameters: Point, seconds: float, cutoff: float
    ) -> TrialRequest:
        parent = candidate.parent
        overrides = hyperparameters | (shaping(parent.policy.overrides) if parent else {})
        return TrialRequest(
            self._history.new_number(),
            "long",
            self._profile.space.policy(candidate.point, overrides),
            Origin.FINISH,
            overrides | candidate.point,
            parent=parent.number if parent else None,
            examples=parent.examples if parent else 0,
            seconds=seconds,
            cutoff=cutoff,
            forecast=forecast(surrogate, self._budget, self._placement, candidate, seconds) if surrogate else None,
        )

    def _other_rates(self, rivals: int) -> list[Point]:
        """Half of the rivals try them. Where the score has a bound, the last round's are better spent near that."""
        searched = (each for each in self._profile.hyperparameters if isinstance(each, Range))
        rates = next((each for each in searched if each.name == "train.lr"), None)
        if (
            rates is None
            or rates.name not in self._hyperparameters
            or (self._budget.trades_score and self._rounds_left == 1)
        ):
            return []
        return other_rates(
            self._hyperparameters, rates, rivals // 2 if self._budget.trades_score else (rivals + 1) // 2
        )

    def _keep_the_best_rate(self) -> None:
        scored = [trial for trial in self._last_round() if trial.divergence is not None]
        if len(scored) < 2 or scored[0].number != self._round[0] or not self._history.distils:
            return
        own = scored[0]
        twins = [trial for trial in scored if trial.point | own.policy.overrides == own.point]
        best = min(twins, key=lambda trial: trial.divergence or 0.0)
        if (best.divergence or 0.0) < _CLEARLY_BETTER * (own.divergence or 0.0):
            self._hyperparameters = best.policy.overrides

    def _last_round(self) -> list[Trial]:
        """Its trials that ended in a model. Of an earlier invocation's round, only the last to end."""
        scored = {trial.number: trial for trial in self._history.attempts if trial.fidelity == "long" and trial.metrics}
        return [scored[number] for number in self._round if number in scored] or list(scored.values())[-1:]

    def _seconds_left(self) -> float:
        return self._budget.seconds_left() - self._spare_seconds

    def _count_rounds(self) -> int:
        budget, checkpoint = self._budget, self._history.checkpoint
        affordable = budget.affordable_rounds(self._placement)
        rounds = min(
            max(affordable, 1) if self._budget.trades_score else 1,
            budget.useful_rounds(self._placement, self._profile.space.offers_few_bits),
            budget.trials_left(),
        )
        if checkpoint:
            rounds = max(min(rounds, affordable, len(_SHARES) - 1, budget.trials_left() - 1), 0)
        return int(rounds)

    def _choose(
        self, surrogate: Surrogate | None, seconds: float, seconds_in_all: float, rivals: int
    ) -> list[Candidate]:
        """The best candidate for all the time that is left, or the best step towards it; and then its rivals.

        There is no `surrogate` where there is no compression to choose.
        """
        best = self._history.best
        if surrogate is None:
            return [Candidate({}, best if best and best.examples else None)]
        cores = self._budget.training_cores(self._placement)
        core_seconds = max(seconds_in_all, 0.0) * cores

        candidates = [Candidate(point) for point in surrogate.points()]
        for parent in self._parents():
            candidates += [Candidate(point, parent) for point in surrogate.points(within=parent.point)]
        candidates = self._safer(self._able_to_win(candidates, surrogate), surrogate, core_seconds)
        chosen = surrogate.choose(candidates, core_seconds, best)
        if self._rounds_left > 1:
            on_the_way = surrogate.points(within=chosen.parent.point if chosen.parent else None, around=chosen.point)
            steps = [Candidate(point, chosen.parent) for point in on_the_way]
            core_seconds = max(seconds, 0.0) * cores
            candidates = self._safer(self._able_to_win([*steps, chosen], surrogate), surrogate, core_seconds)
            chosen = surrogate.choose(candidates, core_seconds, best)
        return [chosen, *other_policies(chosen, candidates, rivals, surrogate, self._history.goal, core_seconds)]

    def _parents(self) -> list[Trial]:
        """The most trained of the models at hand. Those may all have been cut too far, so the best joins them."""
        best = self._history.best
        at_hand = {trial.number: trial for trial in (*self._history.front, self._latest) if trial and trial.examples}
        parents = sorted(at_hand.values(), key=lambda trial: trial.examples)[-_MOST_PARENTS:]
        if best and best.examples and best not in parents:
            parents.append(best)
        return parents

    def _able_to_win(self, candidates: list[Candidate], surrogate: Surrogate) -> list[Candidate]:
        """Once a round has met the goal: what costs no more than it does. A safe policy could then gain nothing."""
        best, goal = self._history.best, self._history.goal
        if not (best and best.met and best.fidelity == "long" and goal.minimized) or goal.custom:
            return candidates
        bound = surrogate.cost(best.point, goal.minimized)
        return [each for each in candidates if surrogate.cost(each.point, goal.minimized) <= bound] or candidates

    def _safer(self, candidates: list[Candidate], surrogate: Surrogate, core_seconds: float) -> list[Candidate]:
        """After a round that lost too much: what is compressed less, or as much and forecast to meet the goal."""
        history, allowed = self._history, self._history.goal.config.max_drop
        nearest = min(self._last_round(), key=history.drop, default=None)
        if allowed is None or nearest is None or not history.loses_too_much(nearest):
            return candidates
        missed = surrogate.lasting_divergence(nearest.point)
        rounds = [trial for trial in history.attempts if trial.fidelity == "long" and trial.metrics]
        tries = sum(surrogate.lasting_divergence(trial.point) == missed for trial in rounds)
        # A forecast that stays just within the bound would take every round, and leave no trained model.
        may_retry = tries < _MOST_TRIES or any(trial.met for trial in rounds)

        def is_safer(candidate: Candidate) -> bool:
            divergence = surrogate.lasting_divergence(candidate.point)
            if divergence == missed:
                return may_retry and history.goal.drop(surrogate.score(candidate, core_seconds)) <= allowed
            return divergence < missed

        safest = min(candidates, key=lambda candidate: surrogate.lasting_divergence(candidate.point))
        return list(filter(is_safer, candidates)) or [safest]
