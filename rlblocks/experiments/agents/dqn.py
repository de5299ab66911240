"""The default agent, for discrete actions."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rlblocks import DiscountedReturn, NStep
from rlblocks.checks import flag, real_number
from rlblocks.experiments.agents import networks
from rlblocks.experiments.agents.batches import Transitions
from rlblocks.experiments.agents.retention import Anchors, Consolidation, boundary_option
from rlblocks.experiments.names import count, function_option, layer_sizes
from rlblocks.learning import (
    LinearSchedule,
    hard_update,
    policy_distillation,
    td_targets,
    value_distillation,
)

_LONGEST_RETURN = 1000
_CLONING_TEMPERATURE = 0.02  # Q-values over this are the logits of the policy that is cloned.
_STEPS_TO_JUDGE, _UNLIKE = 500, 0.7  # when a task's novelty is measured, and what is a high one


class DoubleDQN:
    """Double DQN with Adam, on the squared error: Huber's would undervalue a rare, large reward.

    Epsilon falls from `epsilon_start` to `epsilon_end` over the first `epsilon_steps` of each
    stage. The target network is copied every `target_every` updates. Raises ValueError or
    TypeError for a bad setting, and unless the actions are discrete.

    Args:
        network: `network(observation_space, outputs)` gives a torch module. By default it has the
            layers `hidden`, after convolutions for images.
        n_step: The rewards that a target sums before it bootstraps.
        longest_repeat: A random action is taken k times in a row, with a chance that falls as
            `k ** -2`, and at most this often (Dabney et al., 2021).
        average_rate: If above 0, `act` uses a running average of the weights, at this rate.
        anchor: The weight of `value_distillation` toward Q-values stored with each transition.
        anchor_rate: How far a replay moves the stored values toward the present ones.
        frozen_anchor: If above 0, a stage's end sets the anchors of its task. While other tasks
            are on, they hold with this weight, in place of the TD error.
        specialist: With `frozen_anchor`: earlier tasks that the present one resembles, by
            `novelty`, go on learning, under weak anchors. If it resembles none, a second
            network explores and learns from TD errors, while `model` only imitates that and the
            anchors. It starts untrained, or as a copy of `model` if the task has been on before.
        policy_cloning: Adds `policy_distillation` to the anchors' loss, with this relative weight.
            The gaps between actions can be too small for the squared error to keep.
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
        envs: int = 1,
        network: networks.Factory | str | None = None,
        hidden: Sequence[int] = (128, 128),
        learning_rate: float = 1e-3,
        gamma: float = 0.9,
        n_step: int = 1,
        target_every: int = 100,
        epsilon_start: float = 1.0,
        epsilon_end: float = 0.1,
        epsilon_steps: int = 2000,
        longest_repeat: int = 1,
        average_rate: float = 0.0,
        anchor: float = 0.0,
        anchor_rate: float = 0.02,
        frozen_anchor: float = 0.0,
        specialist: bool = False,
        policy_cloning: float = 0.0,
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
        self._shape, self._envs = observation_space.shape or (), count("envs", envs)
        with networks.seeded(seed):
            model = networks.build(observation_space, self._actions, layer_sizes(hidden), network)
        self.model = model.to(device)
        self.target_model = copy.deepcopy(self.model).requires_grad_(False).eval()
        self._average = networks.Average(self.model, average_rate)
        self._optimizer = networks.adam(self.model.parameters(), learning_rate, self._device)
        self._gamma = real_number("gamma", gamma, 0, 1)
        self._target_every, self._updates = count("target_every", target_every), 0

        self._epsilon = LinearSchedule(
            real_number("epsilon_start", epsilon_start, 0, 1),
            real_number("epsilon_end", epsilon_end, 0, 1),
            count("epsilon_steps", epsilon_steps),
        )
        self._longest_repeat = count("longest_repeat", longest_repeat)
        self._random = np.random.default_rng(seed)
        self._random_actions, self._repeats_left = np.zeros((2, self._envs), np.int64)

        self._floor, self.needed_readers = flag("floor", floor), list[Any]()
        if count("n_step", n_step) > 1:
            self.needed_readers.append(NStep(int(n_step), self.gamma))
        if floor:
            horizon: dict[str, Any] = {"horizon": _LONGEST_RETURN} if self.gamma > 0.995 else {}
            self.needed_readers.append(DiscountedReturn(self.gamma, **horizon))
        self._anchors = Anchors(self._actions, anchor, anchor_rate, frozen_anchor)
        self._policy_cloning = real_number("policy_cloning", policy_cloning)
        if policy_cloning and not self._anchors:
            raise ValueError("policy_cloning needs anchor or frozen_anchor above 0")
        if flag("specialist", specialist) and not frozen_anchor:
            raise ValueError("specialist needs frozen_anchor above 0, or specialist = false")
        self._untrained = copy.deepcopy(self.model) if specialist else None
        # The network that learns from TD errors, and the optimizers of all that learn
        self._learner, self._optimizers = self.model, [self._optimizer]
        self._tasks: list[int] = []
        self._alike: list[int] = []  # the earlier tasks that the present one resembles
        self._start = self.model  # what a specialist for this stage would start as
        self._unjudged: Any = None  # the buffer, until the stage's novelty is known
        self._extra_loss = function_option("extra_loss", extra_loss)
        self._consolidation = Consolidation(
            consolidate, ewc_strength, self.model, self._taken_values, self._plain_loss, seed
        )
        self.needs_boundaries = boundary_option(frozen_anchor, consolidate)

    @property
    def gamma(self) -> float:
        """The discount. It is fixed, since the buffer's returns are made with it."""
        return self._gamma

    def explore(self, obs: np.ndarray, step: int) -> Any:
        """An epsilon-greedy action; with several `envs`, actions `[n]` for `obs` `[n, ...]`."""
        if self._unjudged is not None and step >= _STEPS_TO_JUDGE:
            self._judge_task()
        obs = obs[None] if self._envs == 1 else obs
        actions, left = self._random_actions[: len(obs)], self._repeats_left[: len(obs)]
        starts = (left == 0) & (self._random.random(len(obs)) < self._epsilon(step))
        if new := np.count_nonzero(starts):
            actions[starts] = self._random.integers(self._actions, size=new)
            left[starts] = np.minimum(self._random.zipf(2, new), self._longest_repeat)
        explores = left > 0
        left -= explores
        best = 0 if explores.all() else self._values(self._learner, obs).argmax(1).cpu().numpy()
        chosen = np.where(explores, actions, best)
        return int(chosen[0]) if self._envs == 1 else chosen

    def act(self, obs: np.ndarray) -> np.ndarray:
        """The greedy actions `[n]` for observations `[n, ...]`."""
        return self._values(self._average.model, obs).argmax(1).cpu().numpy()

    def annotate(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The transition's anchor, if there are anchors; with several `envs`, those of each."""
        return self._anchors.fields(
            row["obs"], self._envs > 1, lambda obs: self._values(self.model, obs)
        )

    def start_stage(self, task: int, buffer: Any) -> None:
        """Releases the task's own frozen anchors, and drops the specialist of another task."""
        if self._untrained is not None and self._tasks and task != self._tasks[-1]:
            self._learn_with(self.model)
            self._unjudged, self._start, self._alike = buffer, self._untrained, []
            if task in self._tasks:
                self._start = copy.deepcopy(self._average.model)
        self._anchors.release(task, *self._alike)
        self._tasks.append(task)

    def _judge_task(self) -> None:
        novelties = self._anchors.novelties(self._unjudged)
        self._alike = [task for task, novelty in novelties.items() if novelty <= _UNLIKE]
        self._anchors.release(*self._alike)
        if novelties and not self._alike:
            self._learn_with(copy.deepcopy(self._start).requires_grad_())
        self._unjudged = None

    def _learn_with(self, learner: torch.nn.Module) -> None:
        if learner is not self._learner:
            hard_update(learner, target_model=self.target_model)
        self._learner, self._optimizers = learner, [self._optimizer]
        if learner is not self.model:
            rate = self._optimizer.defaults["lr"]
            self._optimizers.append(networks.adam(learner.parameters(), rate, self._device))

    def end_stage(self, task: int, buffer: Any) -> None:
        """Freezes anchors and consolidates, as far as the options ask for it."""
        self._anchors.freeze(task, buffer, lambda obs: self._values(self._average.model, obs))
        self._consolidation.end_stage(buffer)

    def td_error(self, batch: Any) -> Tensor:
        """Target minus prediction `[batch]`, without learning."""
        rows = self._read(batch)
        return self._errors(rows, self._values(self._learner, rows.obs))

    @torch.enable_grad()
    def learn(self, batch: Any) -> Tensor | dict[str, Tensor]:
        """One update. Returns the TD errors `[batch]`; with `anchor`, a dict that has both."""
        rows = self._read(batch)
        values, live = self.model(rows.obs), self._anchors.unfrozen(rows)
        own = values
        if self._learner is not self.model:
            own = torch.zeros_like(values)
            own[live] = self._learner(rows.obs[live])
        errors = self._errors(rows, own, live)
        loss = (errors.square() * rows.weights()).mean() / 2
        if own is not values:
            loss = loss + self._distance(values, self._anchors.lessons(rows, own), rows.weights())
        elif self._anchors:
            loss = loss + self._distance(values, rows["anchor"], self._anchors.strengths(rows))
        if self._extra_loss is not None:
            loss = loss + self._extra_loss(self, batch)
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        loss.backward()
        self._consolidation.adjust_gradient()
        for optimizer in self._optimizers:
            optimizer.step()
        self._average.update()
        self._updates += 1
        if self._updates % self._target_every == 0:
            hard_update(self._learner, target_model=self.target_model)
        return self._anchors.feedback(rows, values.detach(), errors.detach())

    def _read(self, batch: Any) -> Transitions:
        return Transitions(batch, self._shape, self._device)

    def _values(self, model: torch.nn.Module, obs: Any) -> Tensor:
        obs = torch.from_numpy(obs.astype(np.float32)) if isinstance(obs, np.ndarray) else obs
        with networks.acting(model):
            return model(obs.to(self._device))

    def _errors(self, rows: Transitions, values: Tensor, among: Any = slice(None)) -> Tensor:
        """`[rows]`, with zeros outside `among`."""
        next_obs, floor = rows["next_obs"][among], None
        best = self._values(self._learner, next_obs).argmax(1, keepdim=True)
        future = self.target_model(next_obs).gather(1, best)
        if self._floor:
            # A negative return that a time limit cut short would be too high.
            floor = rows.vector("return")[among]
            floor = floor.masked_fill(floor < 0, -math.inf)
        reward, discount = rows.vector("reward")[among], rows.discount(self.gamma)[among]
        taken = values.gather(1, rows.matrix("action").long())[among, 0]
        errors = values.new_zeros(len(rows))
        errors[among] = td_targets(reward, discount, future, floor) - taken
        return errors

    def _distance(self, values: Tensor, anchors: Tensor, weights: Tensor) -> Tensor:
        distance = value_distillation(values, anchors, weights)
        if not self._policy_cloning:
            return distance
        now, then = values / _CLONING_TEMPERATURE, anchors / _CLONING_TEMPERATURE
        cloning = _CLONING_TEMPERATURE * policy_distillation(now, then, weights)
        return distance + self._policy_cloning * cloning

    def _taken_values(self, batch: Any) -> Iterator[Tensor]:
        """For a Gaussian around Q, the Fisher information is Q's own squared gradient."""
        rows = self._read(batch)
        for obs, action in zip(rows.obs, rows.vector("action").long(), strict=True):
            yield self.model(obs[None])[0, action]

    def _plain_loss(self, batch: Any) -> Tensor:
        rows = self._read(batch)
        return self._errors(rows, self.model(rows.obs)).square().mean() / 2
