"""The built-in agent for continuous actions."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal

from rlblocks.experiments.agents.batches import Transitions
from rlblocks.experiments.agents.retention import Anchors, Consolidation, loss_function
from rlblocks.experiments.names import count, layer_sizes, number
from rlblocks.learning import policy_distillation, soft_update, td_targets

_LOG_STD_RANGE = (-5.0, 2.0)
_FIRST_TEMPERATURE = 0.1
_ANCHOR_SCALE = 0.2  # so that the weights that suit DoubleDQN suit this agent too


class SAC:
    """Soft actor-critic (Haarnoja et al., 2018), with twin critics and a learned temperature.

    Actions are uniform for the first `random_steps` of each stage. The target critics move the
    share `tau` at each update. Rewards are multiplied by `reward_scale`, as values near 1 are
    learned fastest. Raises ValueError for a bad setting, or actions that are no bounded `Box`.

    Args:
        anchor: The weight of a fifth of `policy_distillation`, toward the policy stored with
            each transition.
        anchor_rate: How far a replay moves the stored policy toward the present one.
        frozen_anchor: If above 0, a stage's end freezes its anchors, with this weight.
        consolidate: "ewc", with `ewc_strength`, or "agem". Both act on the actor alone.
        extra_loss: `extra_loss(agent, batch)` is added to the loss. `agent.actor` maps flat
            observations to means and log deviations `[1, n, 2 * actions]`, and `agent.critics`
            maps them, joined with actions from -1 to 1, to `[2, n, 1]`.
    """

    def __init__(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        *,
        seed: int = 0,
        hidden: Sequence[int] = (64, 64),
        learning_rate: float = 3e-3,
        gamma: float = 0.95,
        tau: float = 0.02,
        random_steps: int = 200,
        reward_scale: float = 1.0,
        anchor: float = 0.0,
        anchor_rate: float = 0.02,
        frozen_anchor: float = 0.0,
        consolidate: str | None = None,
        ewc_strength: float = 1.0,
        extra_loss: Callable[[Any, Any], Tensor] | str | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if not (isinstance(action_space, gym.spaces.Box) and action_space.is_bounded()):
            raise ValueError(f"SAC needs a bounded Box of actions, got {action_space}")
        self._space, self._device = action_space, torch.device(device)
        self._inputs, self._actions = (
            math.prod(space.shape or ()) for space in (observation_space, action_space)
        )
        low, high = (np.ravel(edge).astype("f") for edge in (action_space.low, action_space.high))
        self._centre = torch.tensor((high + low) / 2, device=device)
        self._reach = torch.tensor((high - low) / 2, device=device).clamp(min=1e-30)
        self._generator, sizes = torch.Generator().manual_seed(seed), layer_sizes(hidden)
        self.actor = _Ensemble(
            1, [self._inputs, *sizes, 2 * self._actions], self._generator, device
        )
        self.critics = _Ensemble(
            2, [self._inputs + self._actions, *sizes, 1], self._generator, device
        )
        self._targets = copy.deepcopy(self.critics).requires_grad_(False)
        self._log_temperature = torch.tensor(_FIRST_TEMPERATURE, device=device).log()
        self._log_temperature.requires_grad_()
        self._optimizer = torch.optim.Adam(
            [*self.actor.parameters(), *self.critics.parameters(), self._log_temperature],
            number(learning_rate, "learning_rate", 0, 1),
            fused=self._device.type in ("cpu", "cuda"),
        )
        self.gamma, self._tau = number(gamma, "gamma", 0, 1), number(tau, "tau", 0, 1)
        self._reward_scale = number(reward_scale, "reward_scale", 0, math.inf)
        self._random_steps = count(random_steps, "random_steps", 0)
        self._anchors = Anchors(anchor, anchor_rate, frozen_anchor)
        self._extra_loss = loss_function(extra_loss)
        self._consolidation = Consolidation(
            consolidate, ewc_strength, self.actor, self._log_likelihoods, self._plain_loss, seed
        )

    @torch.no_grad()
    def explore(self, obs: np.ndarray, step: int) -> np.ndarray:
        """An action drawn from the policy, for one observation."""
        if step < self._random_steps:
            squashed = 2 * torch.rand(1, self._actions, generator=self._generator) - 1
            return self._to_space(squashed.to(self._device))[0]
        return self._to_space(self._draw(self._policy(self._flat(obs))).tanh())[0]

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """The policy's mean actions `[n, ...]` for observations `[n, ...]`."""
        return self._to_space(self._policy(self._flat(obs))[:, : self._actions].tanh())

    @torch.no_grad()
    def annotate(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The transition's anchor, if there are anchors."""
        return self._anchors.fields(self._policy(self._flat(row["obs"]))) if self._anchors else {}

    def end_stage(self, task: int, buffer: Any) -> None:
        """Freezes anchors and consolidates, as far as the options ask for it."""
        self._anchors.freeze(buffer, lambda held: self._policy(self._read(held).obs).detach())
        self._consolidation.end_stage(buffer)

    @torch.no_grad()
    def td_error(self, batch: Any) -> Tensor:
        """Target minus the critics' mean `[batch]`, without learning."""
        return self._errors(self._read(batch)).mean(0)

    @torch.enable_grad()
    def learn(self, batch: Any) -> Tensor | dict[str, Tensor]:
        """One update. Returns the TD errors `[batch]`; with anchors, a dict that has both."""
        rows = self._read(batch)
        errors, policy = self._errors(rows), self._policy(rows.obs)
        actor_loss, log_probability = self._actor_loss(rows, policy)
        # The temperature rises while the entropy is below minus the number of actions.
        loss = actor_loss - self._log_temperature * (
            log_probability.detach().mean() - self._actions
        )
        loss = loss + (errors.square() * rows.weights()).mean()
        if self._anchors:
            (strengths, rates), anchors = self._anchors.terms(rows), rows["anchor"]
            distance = policy_distillation(_gaussian(policy), _gaussian(anchors), strengths)
            loss = loss + _ANCHOR_SCALE * distance
        if self._extra_loss is not None:
            loss = loss + self._extra_loss(self, batch)
        self._optimizer.zero_grad()
        loss.backward()
        self._consolidation.adjust_gradient()
        self._optimizer.step()
        soft_update(self.critics, target_model=self._targets, tau=self._tau)
        errors = errors.detach().mean(0)
        if self._anchors:
            anchors = anchors.lerp(policy.detach(), rates[:, None])
            return {"surprise": errors.abs(), "anchor": anchors}
        return errors

    def _errors(self, rows: Transitions) -> Tensor:
        """`[2, rows]`: the soft target minus each critic's value."""
        with torch.no_grad():
            next_obs = rows.matrix("next_obs")
            action, log_probability = self._sample(self._policy(next_obs))
            future = self._targets(torch.cat([next_obs, action], 1)).amin(0)[:, 0]
            future -= self._log_temperature.exp() * log_probability
            reward = self._reward_scale * rows["reward"]
            targets = td_targets(reward, rows.discount(self.gamma), future)
        taken = (rows.matrix("action") - self._centre) / self._reach
        return targets - self.critics(torch.cat([rows.obs, taken], 1))[:, :, 0]

    def _actor_loss(self, rows: Transitions, policy: Tensor) -> tuple[Tensor, Tensor]:
        action, log_probability = self._sample(policy)
        values = self.critics(torch.cat([rows.obs, action], 1), fixed=True).amin(0)[:, 0]
        temperature = self._log_temperature.detach().exp()
        return (temperature * log_probability - values).mean(), log_probability

    def _policy(self, obs: Tensor) -> Tensor:
        """`[n, 2 * actions]`: the means and log deviations of a Gaussian, before tanh."""
        mean, log_std = self.actor(obs)[0].chunk(2, 1)
        return torch.cat([mean, log_std.clamp(*_LOG_STD_RANGE)], 1)

    def _noise(self, rows: int) -> Tensor:
        return torch.randn(rows, self._actions, generator=self._generator).to(self._device)

    def _draw(self, policy: Tensor) -> Tensor:
        mean, log_std = policy.chunk(2, 1)
        return mean + log_std.exp() * self._noise(len(policy))

    def _sample(self, policy: Tensor) -> tuple[Tensor, Tensor]:
        """Actions `[n, actions]` from -1 to 1, and their log densities `[n]`."""
        (mean, log_std), noise = policy.chunk(2, 1), self._noise(len(policy))
        raw = mean + log_std.exp() * noise
        # log(1 - tanh(x) ** 2), in a form that stays finite for large x
        squeeze = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))
        gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        return raw.tanh(), (gaussian - squeeze).sum(1)

    def _log_likelihoods(self, batch: Any) -> Iterator[Tensor]:
        for obs in self._read(batch).obs:
            policy = self._policy(obs[None])
            yield _gaussian(policy).log_prob(self._draw(policy).detach()).sum()

    def _plain_loss(self, batch: Any) -> Tensor:
        rows = self._read(batch)
        return self._actor_loss(rows, self._policy(rows.obs))[0]

    def _read(self, batch: Any) -> Transitions:
        return Transitions(batch, self._inputs, self._device)

    def _flat(self, obs: np.ndarray) -> Tensor:
        return torch.from_numpy(obs.astype(np.float32).reshape(-1, self._inputs)).to(self._device)

    def _to_space(self, squashed: Tensor) -> np.ndarray:
        space, actions = self._space, (self._centre + self._reach * squashed).cpu().numpy()
        return actions.reshape(-1, *space.shape).astype(space.dtype).clip(space.low, space.high)


def _gaussian(policy: Tensor) -> Normal:
    mean, log_std = policy.chunk(2, 1)
    return Normal(mean, log_std.exp(), validate_args=False)


class _Ensemble(nn.Module):
    """Perceptrons that run as one: from `[n, sizes[0]]` to `[members, n, sizes[-1]]`."""

    def __init__(
        self,
        members: int,
        sizes: Sequence[int],
        generator: torch.Generator,
        device: torch.device | str,
    ) -> None:
        super().__init__()
        self.layers: list[Tensor] = []  # each layer's weight, then its bias
        for inputs, outputs in pairwise(sizes):
            for rows in (inputs, 1):
                values = 2 * torch.rand(members, rows, outputs, generator=generator) - 1
                parameter = nn.Parameter((values / math.sqrt(inputs)).to(device))
                self.register_parameter(f"part{len(self.layers)}", parameter)
                self.layers.append(parameter)

    def forward(self, inputs: Tensor, fixed: bool = False) -> Tensor:
        """With `fixed`, the gradient reaches the inputs but not the parameters."""
        layers = [part.detach() for part in self.layers] if fixed else self.layers
        values = inputs.expand(len(layers[0]), -1, -1)
        for index in range(0, len(layers), 2):
            values = values.relu() if index else values
            values = torch.baddbmm(layers[index + 1], values, layers[index])
        return values
