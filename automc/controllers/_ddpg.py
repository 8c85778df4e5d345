"""An actor-critic that walks the layers: AMC (He et al. 2018) and HAQ (Wang et al. 2019), on DDPG.

An episode visits each dimension in turn. The actor maps the state to a continuous action, which is rounded to an
option. The finished point's reward, less a baseline, is all that the episode earns, and nothing is discounted.

The papers spend hundreds of episodes, and begin with no guess. With a few dozen and a good guess, this departs:

- An action is an offset from `space.start`, counted in options. The actor starts at zero, so there is no warm-up.
- The critic is quadratic in the action (as in Gu et al. 2016), and its values for an episode's steps must add up
  to the reward. Fitting each step to the whole reward would count every other step's effect as noise. As nothing
  is bootstrapped, there are no target networks.
- Actions are clipped to the budget after the walk, where the critic expects to lose least. AMC clips during it,
  which makes the last layers pay for whatever the first ones took.
"""

from collections.abc import Callable
from functools import partial
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor, nn

from automc.controllers._builtin import BuiltIn
from automc.controllers._coordinates import Coordinates, decode, from_position, to_position
from automc.core import Choice, Space

_HIDDEN = 16
_BATCH = 24
_CRITIC_UPDATES, _ACTOR_UPDATES = 8, 4
_CRITIC_RATE, _ACTOR_RATE = 0.04, 0.1
_WEIGHT_DECAY = 0.01
# The noise changes about this many options in the first episode, and in the last.
_FIRST_CHANGES, _LAST_CHANGES, _NOISE_DECAY = 4.0, 2.0, 0.97
# Until it learns better, the critic holds that a step away from the start loses a little.
_PRIOR_CURVATURE = 0.1
# The critic is a guess far from the points that it has seen, so the actor is drawn to the best of them.
_ANCHOR = 0.3
# How strongly clipping follows the critic, and not chance.
_WORTH = 4


class _Network(nn.Module):
    """An MLP over the state, plus a row of a table for each dimension. Its output starts at zero."""

    def __init__(self, dimensions: int, inputs: int, outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.hidden = nn.Parameter(_tensor(rng.normal(0, inputs**-0.5, (inputs, _HIDDEN))))
        self.output = nn.Parameter(_tensor(np.zeros((_HIDDEN, outputs))))
        self.table = nn.Parameter(_tensor(np.zeros((dimensions, outputs))))

    def forward(self, states: Tensor, index: int | slice = slice(None)) -> Tensor:
        # The MLP moves every dimension at once, so it is scaled to learn no faster than the table.
        return self.table[index] + torch.tanh(states @ self.hidden) @ self.output / _HIDDEN


class Ddpg(BuiltIn):
    """The actor-critic controller."""

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._origin = self.positions(self.start)
        ordered = [each for each in space.dimensions if isinstance(each, Choice) and each.ordered]
        self._smallest = space.start | {each.name: each.options[0] for each in ordered}

        # The part of the state that no action changes: a bias, the position, what the rest could save, the features.
        count, width = len(space.dimensions), max((len(each.features) for each in ordered), default=0)
        self._context = np.zeros((count, 3 + width))
        point, full = dict(space.start), space.load(space.start)
        for index, dimension in reversed(list(enumerate(space.dimensions))):
            self._context[index, :3] = 1, index / count, full - space.load(point)
            if isinstance(dimension, Choice) and dimension.ordered:
                self._context[index, 3:] = dimension.features
            point[dimension.name] = self._smallest[dimension.name]

        rng = np.random.default_rng(seed % 2**32)
        self._actor, self._critic = _Network(count, 5 + width, 1, rng), _Network(count, 5 + width, 2, rng)
        self._actor_optimizer = torch.optim.Adam(self._actor.parameters(), _ACTOR_RATE, (0.5, 0.99), fused=True)
        self._critic_optimizer = torch.optim.Adam(self._critic.parameters(), _CRITIC_RATE, (0.8, 0.99), fused=True)
        self._replay: list[tuple[Tensor, Tensor]] = []
        self._latest_states: Tensor | None = None

    def propose(self, rng: np.random.Generator) -> Coordinates:
        self._learn(rng)
        noise = self.spread(_LAST_CHANGES + (_FIRST_CHANGES - _LAST_CHANGES) * _NOISE_DECAY ** len(self.history))

        def act(index: int, state: np.ndarray) -> float:
            mean = self._origin[index] + self.steps[index] * self._actor(_tensor(state), index).item()
            normal = NormalDist(min(max(mean, 0), 1), noise[index])
            position = normal.inv_cdf(rng.uniform(normal.cdf(0), normal.cdf(1)))
            return from_position(self.space.dimensions[index], position)

        with torch.no_grad():
            coordinates, self._latest_states = self._walk(act)
        return self.mutate(coordinates, rng)

    def worth(self, proposal: Coordinates, rng: np.random.Generator) -> np.ndarray:
        worth = super().worth(proposal, rng)
        if self._latest_states is None:
            return worth
        value, actions = partial(self._value, self._latest_states), self._actions(proposal)
        loss = (value(actions) - value(actions - 1)).numpy(force=True)
        return worth * np.exp(_WORTH * np.clip(loss / (np.abs(loss).mean() or 1), -5, 5))

    def _walk(self, act: Callable[[int, np.ndarray], float]) -> tuple[Coordinates, Tensor]:
        """One episode: the point, and the state at each step."""
        point, previous = dict(self._smallest), 0.0
        coordinates, states = [], []
        for index, dimension in enumerate(self.space.dimensions):
            # With the rest at their smallest, the load is what the choices so far have used.
            states.append(np.append(self._context[index], (self.space.load(point), previous)))
            coordinates.append(act(index, states[-1]))
            point |= decode([dimension], coordinates[-1:])
            previous = to_position(dimension, coordinates[-1])
        return tuple(coordinates), _tensor(np.stack(states))

    def _episode(self, coordinates: Coordinates) -> tuple[Tensor, Tensor]:
        """The states and actions that lead to a point, whoever proposed it."""
        return self._walk(lambda index, _: coordinates[index])[1], self._actions(coordinates)

    def _actions(self, coordinates: Coordinates) -> Tensor:
        return _tensor((self.positions(coordinates) - self._origin) / self.steps)

    def _value(self, states: Tensor, actions: Tensor) -> Tensor:
        slope, curvature = self._critic(states).unbind(-1)
        return slope * actions + (curvature - _PRIOR_CURVATURE) * actions**2

    @torch.enable_grad()
    def _learn(self, rng: np.random.Generator) -> None:
        new = self.history[len(self._replay) :]
        self._replay += [self._episode(coordinates) for coordinates, _ in new]
        if not new or len(self._replay) < 2:
            return
        states, actions = (torch.stack(column) for column in zip(*self._replay, strict=True))
        advantages = self.fitness()
        advantages -= np.median(advantages)
        rewards = _tensor(advantages / (np.abs(advantages).mean() or 1))
        best = self._actions(self.best())
        low, high = (_tensor((end - self._origin) / self.steps) for end in (0, 1))

        # A round for each new episode; a replayed log needs no more than a few dozen.
        for _ in range(min(len(new), 30)):
            for _ in range(_CRITIC_UPDATES):
                rows = torch.from_numpy(rng.permutation(len(rewards))[:_BATCH])
                errors = rewards[rows] - self._value(states[rows], actions[rows]).sum(1)
                # The baseline is the batch's mean error.
                loss = nn.functional.huber_loss(errors, errors.mean().expand_as(errors))
                decay = self._critic.table.square().sum() + self._critic.output.square().sum()
                _descend(self._critic_optimizer, loss + _WEIGHT_DECAY * decay)
            for _ in range(_ACTOR_UPDATES):
                visited = states[torch.from_numpy(rng.integers(len(states), size=4))]
                chosen = self._actor(visited).squeeze(-1)
                value = self._value(visited, chosen.clamp(low, high))
                _descend(self._actor_optimizer, (_ANCHOR * (chosen - best) ** 2 - value).mean())


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).float()


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
