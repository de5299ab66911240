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

from rlblocks.checks import real_number
from rlblocks.experiments.agents import networks
from rlblocks.experiments.agents.batches import Transitions
from rlblocks.experiments.agents.retention import Anchors, Consolidation, boundary_option
from rlblocks.experiments.names import count, function_option, layer_sizes
from rlblocks.learning import policy_distillation, soft_update, td_targets

_LOG_STD_RANGE = (-5.0, 2.0)
_FIRST_TEMPERATURE = 0.1
_FEATURES = 64
_ANCHOR_SCALE = 0.2  # so that the weights that suit DoubleDQN suit this agent too


class SAC:
    """Soft actor-critic (Haarnoja et al., 2018), with twin critics and a learned temperature.

    Actions are uniform for the first `random_steps` of each stage. The target critics move the
    share `tau` at each update. Rewards are multiplied by `reward_scale`, as values near 1 are
    learned fastest. Raises ValueError or TypeError for a bad setting, and unless the actions are a
    bounded `Box`.

    Args:
        network: `network(observation_space, outputs)` gives a torch module that encodes
            observations, once for the actor and once for the critics. The layers `hidden` follow.
            By default images get convolutions.
        average_rate: If above 0, `act` uses a running average of the actor, at this rate.
        anchor: The weight of a fifth of `policy_distillation`, toward the policy stored with
            each transition.
        anchor_rate: How far a replay moves the stored policy toward the present one.
        frozen_anchor: If above 0, a stage's end sets the anchors of its task. While other tasks
            are on, they hold with this weight.
        consolidate: "ewc", with `ewc_strength`, or "agem". Both act on the actor alone.
        extra_loss: `extra_loss(agent, batch)` is added to the loss. `agent.actor` maps
            observations to means and log deviations `[1, n, 2 * actions]`. `agent.critics` maps
            their `agent.encoder` features, joined with actions from -1 to 1, to `[2, n, 1]`.
    """

    def __init__(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        *,
        seed: int = 0,
        envs: int = 1,
        network: networks.Factory | str | None = None,
        hidden: Sequence[int] = (64, 64),
        learning_rate: float = 3e-3,
        gamma: float = 0.95,
        tau: float = 0.02,
        random_steps: int = 200,
        reward_scale: float = 1.0,
        average_rate: float = 0.0,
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
        self._shape, self._envs = observation_space.shape or (), count("envs", envs)
        self._actions = math.prod(action_space.shape)
        low, high = (np.ravel(edge).astype("f") for edge in (action_space.low, action_space.high))
        self._centre = torch.tensor((high + low) / 2, device=device)
        self._reach = torch.tensor((high - low) / 2, device=device).clamp(min=1e-30)
        self._generator, sizes = torch.Generator().manual_seed(seed), layer_sizes(hidden)
        with networks.seeded(seed):
            encoders = [_encoder(observation_space, network).to(device) for _ in range(2)]
        inputs = encoders[0](torch.zeros(2, *self._shape, device=device)).shape[1]
        head = _Ensemble(1, [inputs, *sizes, 2 * self._actions], self._generator, device)
        self.actor, self.encoder = nn.Sequential(encoders[0], head), encoders[1]
        self.critics = _Ensemble(2, [inputs + self._actions, *sizes, 1], self._generator, device)
        self._values = nn.ModuleList([self.encoder, self.critics])
        self._targets = copy.deepcopy(self._values).requires_grad_(False).eval()
        self._average = networks.Average(self.actor, average_rate)
        self._log_temperature = torch.tensor(_FIRST_TEMPERATURE, device=device).log()
        self._log_temperature.requires_grad_()
        parameters = [*self.actor.parameters(), *self._values.parameters(), self._log_temperature]
        self._optimizer = networks.adam(parameters, learning_rate, self._device)
        self._gamma, self._tau = real_number("gamma", gamma, 0, 1), real_number("tau", tau, 0, 1)
        self._reward_scale = real_number("reward_scale", reward_scale)
        self._random_steps = count("random_steps", random_steps, 0)
        self._anchors = Anchors(2 * self._actions, anchor, anchor_rate, frozen_anchor)
        self._extra_loss = function_option("extra_loss", extra_loss)
        self._consolidation = Consolidation(
            consolidate, ewc_strength, self.actor, self._log_likelihoods, self._plain_loss, seed
        )
        self.needs_boundaries = boundary_option(frozen_anchor, consolidate)

    @property
    def gamma(self) -> float:
        """The discount. It is fixed, since a buffer's returns are made with it."""
        return self._gamma

    def explore(self, obs: np.ndarray, step: int) -> np.ndarray:
        """An action drawn from the policy; with several `envs`, one for each of `obs`."""
        obs = obs[None] if self._envs == 1 else obs
        if step < self._random_steps:
            uniform = torch.rand(len(obs), self._actions, generator=self._generator)
            actions = self._to_space(2 * uniform.to(self._device) - 1)
        else:
            actions = self._to_space(self._draw(self._acting_policy(self.actor, obs)).tanh())
        return actions[0] if self._envs == 1 else actions

    def act(self, obs: np.ndarray) -> np.ndarray:
        """The policy's mean actions `[n, ...]` for observations `[n, ...]`."""
        means = self._acting_policy(self._average.model, obs)[:, : self._actions]
        return self._to_space(means.tanh())

    def annotate(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The transition's anchor, if there are anchors; with several `envs`, those of each."""
        return self._anchors.fields(
            row["obs"], self._envs > 1, lambda obs: self._acting_policy(self.actor, obs)
        )

    def start_stage(self, task: int, buffer: Any) -> None:
        """Releases the task's own frozen anchors."""
        self._anchors.release(task)

    def end_stage(self, task: int, buffer: Any) -> None:
        """Freezes anchors and consolidates, as far as the options ask for it."""
        actor = self._average.model
        self._anchors.freeze(task, buffer, lambda obs: self._acting_policy(actor, obs))
        self._consolidation.end_stage(buffer)

    @torch.no_grad()
    def td_error(self, batch: Any) -> Tensor:
        """Target minus the critics' mean `[batch]`, without learning."""
        return self._errors(self._read(batch)).mean(0)

    @torch.enable_grad()
    def learn(self, batch: Any) -> Tensor | dict[str, Tensor]:
        """One update. Returns the TD errors `[batch]`; with `anchor`, a dict that has both."""
        rows = self._read(batch)
        errors, policy = self._errors(rows), self._policy(rows.obs)
        actor_loss, log_probability = self._actor_loss(rows, policy)
        # The temperature rises while the entropy is below minus the number of actions.
        loss = actor_loss - self._log_temperature * (
            log_probability.detach().mean() - self._actions
        )
        loss = loss + (errors.square() * rows.weights()).mean()
        if self._anchors:
            strengths, anchors = self._anchors.strengths(rows), rows["anchor"]
            distance = policy_distillation(_gaussian(policy), _gaussian(anchors), strengths)
            loss = loss + _ANCHOR_SCALE * distance
        if self._extra_loss is not None:
            loss = loss + self._extra_loss(self, batch)
        self._optimizer.zero_grad()
        loss.backward()
        self._consolidation.adjust_gradient()
        self._optimizer.step()
        self._average.update()
        soft_update(self._values, target_model=self._targets, tau=self._tau)
        return self._anchors.feedback(rows, policy.detach(), errors.detach().mean(0))

    def _errors(self, rows: Transitions) -> Tensor:
        """`[2, rows]`: the soft target minus each critic's value."""
        with torch.no_grad():
            next_obs, (encoder, critics) = rows["next_obs"], self._targets
            action, log_probability = self._sample(self._policy(next_obs))
            future = critics(torch.cat([encoder(next_obs), action], 1)).amin(0)[:, 0]
            future -= self._log_temperature.exp() * log_probability
            reward = self._reward_scale * rows["reward"]
            targets = td_targets(reward, rows.discount(self.gamma), future)
        taken = (rows.matrix("action") - self._centre) / self._reach
        return targets - self.critics(torch.cat([self.encoder(rows.obs), taken], 1))[:, :, 0]

    def _actor_loss(self, rows: Transitions, policy: Tensor) -> tuple[Tensor, Tensor]:
        action, log_probability = self._sample(policy)
        with torch.no_grad():
            features = self.encoder(rows.obs)
        values = self.critics(torch.cat([features, action], 1), fixed=True).amin(0)[:, 0]
        temperature = self._log_temperature.detach().exp()
        return (temperature * log_probability - values).mean(), log_probability

    def _policy(self, obs: Tensor, actor: nn.Module | None = None) -> Tensor:
        """`[n, 2 * actions]`: the means and log deviations of a Gaussian, before tanh."""
        mean, log_std = (actor or self.actor)(obs)[0].chunk(2, 1)
        return torch.cat([mean, log_std.clamp(*_LOG_STD_RANGE)], 1)

    def _acting_policy(self, actor: nn.Module, obs: Any) -> Tensor:
        obs = torch.from_numpy(obs.astype(np.float32)) if isinstance(obs, np.ndarray) else obs
        with networks.acting(actor):
            return self._policy(obs.to(self._device), actor)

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
        return Transitions(batch, self._shape, self._device)

    def _to_space(self, squashed: Tensor) -> np.ndarray:
        space, actions = self._space, (self._centre + self._reach * squashed).cpu().numpy()
        return actions.reshape(-1, *space.shape).astype(space.dtype).clip(space.low, space.high)


def _encoder(space: gym.Space, network: networks.Factory | str | None) -> nn.Module:
    if network is None and not networks.is_image(space):
        return nn.Sequential(networks.Inputs(space), nn.Flatten())
    features = networks.build(space, _FEATURES, [], network)
    return nn.Sequential(features, nn.LayerNorm(_FEATURES), nn.Tanh())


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
