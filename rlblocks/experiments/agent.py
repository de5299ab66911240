"""What the runner asks of an agent, and the default one."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rlblocks.experiments.names import count, number
from rlblocks.experiments.perceptron import Adam, Perceptron
from rlblocks.learning import LinearSchedule


class Agent(Protocol):
    """Built as `factory(observation_space, action_space, **options)`, with `seed` if named."""

    def explore(self, obs: np.ndarray, step: int) -> Any:
        """The training action for one observation; `step` counts from 0 in each stage."""

    def act(self, obs: np.ndarray) -> Any:
        """The evaluation actions `[n, ...]` for observations `[n, ...]`."""

    def learn(self, batch: Any) -> Tensor | None:
        """Takes one update, and returns the TD errors `[batch]` if it has any."""


class DoubleDQN:
    """Double DQN on the CPU: a multilayer perceptron, Adam, and the update of `DoubleQLoss`.

    Epsilon falls from `epsilon_start` to `epsilon_end` over the first `epsilon_steps` of each
    stage. The target network is copied every `target_every` updates. Raises ValueError for a bad
    setting, and unless the actions are discrete.
    """

    def __init__(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        *,
        seed: int = 0,
        hidden: Sequence[int] = (128, 128),
        learning_rate: float = 1e-3,
        gamma: float = 0.9,
        target_every: int = 100,
        epsilon_start: float = 1.0,
        epsilon_end: float = 0.1,
        epsilon_steps: int = 2000,
    ) -> None:
        if not isinstance(action_space, gym.spaces.Discrete) or action_space.start != 0:
            raise ValueError(f"DoubleDQN needs discrete actions from 0, got {action_space}")
        if not isinstance(hidden, list | tuple):
            raise ValueError(f"hidden must be a list of layer sizes, got {hidden!r}")
        self._actions = int(action_space.n)
        self._inputs = math.prod(observation_space.shape or ())
        sizes = [self._inputs, *(count(size, "hidden") for size in hidden), self._actions]
        self.model, self.target_model = Perceptron(sizes, seed), Perceptron(sizes, seed)
        self.gamma = number(gamma, "gamma", 0, 1)
        self._optimizer = Adam(self.model, number(learning_rate, "learning_rate", 0, 1))
        self._epsilon = LinearSchedule(
            number(epsilon_start, "epsilon_start", 0, 1),
            number(epsilon_end, "epsilon_end", 0, 1),
            count(epsilon_steps, "epsilon_steps"),
        )
        self._target_every = count(target_every, "target_every")
        self._updates = 0
        self._random = np.random.default_rng(seed)

    def explore(self, obs: np.ndarray, step: int) -> int:
        # Deciding first spares the forward pass of a random action.
        if self._random.random() < self._epsilon(step):
            return int(self._random.integers(self._actions))
        return int(self.act(obs[None])[0])

    def act(self, obs: np.ndarray) -> np.ndarray:
        inputs = torch.from_numpy(obs.astype(np.float32).reshape(-1, self._inputs))
        return self.model.forward(inputs)[-1].numpy().argmax(axis=1)

    def td_error(self, batch: Any) -> Tensor:
        """Target minus prediction `[batch]`, without learning."""
        return torch.from_numpy(self._evaluate(batch)[0])

    @torch.inference_mode()
    def learn(self, batch: Any) -> Tensor:
        errors, actions, features = self._evaluate(batch)
        rows, weights = len(errors), _vector(batch, "weights", len(errors), default=1.0)
        slope = np.zeros((rows, self._actions), np.float32)
        slope[np.arange(rows), actions] = errors.clip(-1, 1) * weights / -rows  # Huber's
        self.model.backward(features, torch.from_numpy(slope))
        self._optimizer.step()
        self._updates += 1
        if self._updates % self._target_every == 0:
            self.target_model.parameters.copy_(self.model.parameters)
        return torch.from_numpy(errors)

    def _evaluate(self, batch: Any) -> tuple[np.ndarray, np.ndarray, list[Tensor]]:
        obs, next_obs = _field(batch, "obs"), _field(batch, "next_obs")
        rows = len(obs)
        if obs.size != rows * self._inputs:
            raise ValueError(
                f"DoubleDQN learns from single steps of {self._inputs} numbers, not from "
                f"slices or frame stacks: obs has shape {list(obs.shape)}"
            )
        both = torch.from_numpy(np.concatenate([obs, next_obs], dtype="f").reshape(2 * rows, -1))
        features = self.model.forward(both)
        values, each = features[-1].numpy(), np.arange(rows)
        next_values = self.target_model.forward(both[rows:])[-1].numpy()
        future = next_values[each, values[rows:].argmax(axis=1)]
        if find_field(batch, "discount") is None:
            future *= self.gamma * (1 - _vector(batch, "terminated", rows))
        else:
            future *= _vector(batch, "discount", rows)
        actions = _vector(batch, "action", rows).astype(int)
        return _vector(batch, "reward", rows) + future - values[each, actions], actions, features


def find_field(batch: Any, name: str) -> Any:
    """A field of a dict or an attribute of any other batch; None if it is absent."""
    return batch.get(name) if isinstance(batch, dict) else getattr(batch, name, None)


def _field(batch: Any, name: str) -> np.ndarray:
    value = find_field(batch, name)
    if value is None:
        raise ValueError(f"the batch has no field {name!r}")
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


def _vector(batch: Any, name: str, rows: int, default: float | None = None) -> Any:
    if default is not None and find_field(batch, name) is None:
        return default
    return _field(batch, name).reshape(rows).astype(np.float32, copy=False)
