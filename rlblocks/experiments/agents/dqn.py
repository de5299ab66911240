"""The default agent, for discrete actions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rlblocks import DiscountedReturn
from rlblocks.experiments.agents.batches import Transitions
from rlblocks.experiments.agents.perceptron import Adam, Perceptron
from rlblocks.experiments.agents.retention import Anchors, Consolidation, loss_function
from rlblocks.experiments.names import count, layer_sizes, number
from rlblocks.learning import DoubleQLoss, LinearSchedule, td_targets

_LONGEST_RETURN = 1000


class DoubleDQN:
    """Double DQN: a multilayer perceptron, Adam, and the update of `DoubleQLoss`.

    Epsilon falls from `epsilon_start` to `epsilon_end` over the first `epsilon_steps` of each
    stage. The target network is copied every `target_every` updates. Raises ValueError for a bad
    setting, and unless the actions are discrete.

    Args:
        anchor: The weight of `value_distillation` toward Q-values stored with each transition.
        anchor_rate: How far a replay moves the stored values toward the present ones.
        frozen_anchor: If above 0, a stage's end freezes its anchors, with this weight.
        floor: Raises each target to the transition's stored "return", if that is not negative.
        consolidate: "ewc", with `ewc_strength`, or "agem".
        extra_loss: `extra_loss(agent, batch)` is added to the loss. `agent.model` is a torch
            module from observations `[n, ...]` to Q-values `[n, actions]`.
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
        anchor: float = 0.0,
        anchor_rate: float = 0.02,
        frozen_anchor: float = 0.0,
        floor: bool = False,
        consolidate: str | None = None,
        ewc_strength: float = 1.0,
        extra_loss: Callable[[Any, Any], Tensor] | str | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if not isinstance(action_space, gym.spaces.Discrete) or action_space.start != 0:
            raise ValueError(
                f"DoubleDQN needs discrete actions from 0, got {action_space}; "
                'for continuous ones, use the agent "sac"'
            )
        self._actions, self._device = int(action_space.n), torch.device(device)
        self._inputs = math.prod(observation_space.shape or ())
        sizes = [self._inputs, *layer_sizes(hidden), self._actions]
        self.model, self.target_model = (Perceptron(sizes, seed, device) for _ in range(2))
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
        self._anchors = Anchors(anchor, anchor_rate, frozen_anchor)
        if not isinstance(floor, bool):
            raise ValueError(f"floor must be true or false, got {floor!r}")
        self._floor = floor
        horizon: dict[str, Any] = {"horizon": _LONGEST_RETURN} if self.gamma > 0.995 else {}
        self.needed_readers = [DiscountedReturn(self.gamma, **horizon)] if floor else []
        self._extra_loss = loss_function(extra_loss)
        self._consolidation = Consolidation(
            consolidate, ewc_strength, self.model, self._taken_values, self._plain_loss, seed
        )

    def explore(self, obs: np.ndarray, step: int) -> int:
        """An epsilon-greedy action for one observation."""
        # Deciding first spares the forward pass of a random action.
        if self._random.random() < self._epsilon(step):
            return int(self._random.integers(self._actions))
        return int(self.act(obs[None])[0])

    def act(self, obs: np.ndarray) -> np.ndarray:
        """The greedy actions `[n]` for observations `[n, ...]`."""
        return self._values(obs).cpu().numpy().argmax(axis=1)

    def annotate(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The transition's anchor, if there are anchors."""
        return self._anchors.fields(self._values(row["obs"])) if self._anchors else {}

    def end_stage(self, task: int, buffer: Any) -> None:
        """Freezes anchors and consolidates, as far as the options ask for it."""
        self._anchors.freeze(buffer, lambda held: self.model.features(self._read(held).obs)[-1])
        self._consolidation.end_stage(buffer)

    def td_error(self, batch: Any) -> Tensor:
        """Target minus prediction `[batch]`, without learning."""
        return self._evaluate(self._read(batch))[0]

    def learn(self, batch: Any) -> Tensor | dict[str, Tensor]:
        """One update. Returns the TD errors `[batch]`; with anchors, a dict that has both."""
        with torch.inference_mode():
            rows = self._read(batch)
            errors, actions, features = self._evaluate(rows)
            values = features[-1][: len(rows)]
            # The loss's slope at the outputs: Huber's, and that of the anchors' mean square.
            huber = errors.clamp(-1, 1) * rows.weights() / -len(rows)
            slope = torch.zeros_like(values).scatter_(1, actions, huber[:, None])
            if self._anchors:
                (strengths, rates), anchors = self._anchors.terms(rows), rows["anchor"]
                slope.addcmul_(values - anchors, strengths[:, None], value=2 / values.numel())
            self.model.backward(features, slope)
        with torch.enable_grad():
            if self._extra_loss is not None:
                self._extra_loss(self, batch).backward()
            self._consolidation.adjust_gradient()
        self._optimizer.step()
        self._updates += 1
        if self._updates % self._target_every == 0:
            self.target_model.weights.detach().copy_(self.model.weights.detach())
        if self._anchors:
            return {"surprise": errors.abs(), "anchor": anchors.lerp(values, rates[:, None])}
        return errors.clone()  # out of inference mode, so that the caller may change it

    def _read(self, batch: Any) -> Transitions:
        return Transitions(batch, self._inputs, self._device)

    def _values(self, obs: np.ndarray) -> Tensor:
        inputs = torch.from_numpy(obs.astype(np.float32).reshape(-1, self._inputs))
        return self.model.features(inputs.to(self._device))[-1]

    def _evaluate(self, rows: Transitions) -> tuple[Tensor, Tensor, list[Tensor]]:
        next_obs, actions = rows.matrix("next_obs"), rows.matrix("action").long()
        features = self.model.features(torch.cat([rows.obs, next_obs]))
        values, next_values = features[-1].chunk(2)
        best = next_values.argmax(1, keepdim=True)
        future = self.target_model.features(next_obs)[-1].gather(1, best)
        floor = None
        if self._floor:
            # A negative return that a time limit cut short would be too high.
            floor = rows.vector("return")
            floor = floor.masked_fill(floor < 0, -math.inf)
        targets = td_targets(rows["reward"], rows.discount(self.gamma), future, floor)
        return targets - values.gather(1, actions)[:, 0], actions, features

    def _taken_values(self, batch: Any) -> Iterator[Tensor]:
        """For a Gaussian around Q, the Fisher information is Q's own squared gradient."""
        rows = self._read(batch)
        for obs, action in zip(rows.obs, rows.vector("action").long(), strict=True):
            yield self.model(obs[None])[0, action]

    def _plain_loss(self, batch: Any) -> Tensor:
        return DoubleQLoss(self.model, self.target_model, self.gamma)(batch).loss
