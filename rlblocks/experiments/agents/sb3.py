"""An off-policy algorithm of Stable-Baselines3 as an agent."""

from typing import Any

import attrs
import gymnasium as gym
import numpy as np
import torch

from rlblocks.experiments.agents.batches import Transitions
from rlblocks.experiments.names import import_callable, unknown
from rlblocks.extras import import_extra

_ALGORITHMS = ("DQN", "SAC", "TD3", "DDPG")
_RUNNERS_OWN = ("buffer_size", "batch_size", "train_freq", "gradient_steps", "n_steps")


class SB3Agent:
    """Stable-Baselines3's `algorithm`, as `self.model`, learning from the runner's batches.

    `algorithm` is "DQN", "SAC", "TD3", "DDPG", or an off-policy class or "module:Class"; by default
    DQN for discrete actions and SAC for others. `options` go to it. Its schedules run over
    `total_steps`, and its actions are random for its own `learning_starts` steps. It gives no
    TD errors. Needs the extra `sb3`. Raises ValueError for another algorithm, an option that the
    runner decides, or a batch with importance weights.
    """

    packages = ("stable_baselines3",)

    def __init__(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        *,
        algorithm: Any = None,
        policy: Any = "MlpPolicy",
        seed: int = 0,
        device: torch.device | str = "cpu",
        total_steps: int = 100_000,
        **options: Any,
    ) -> None:
        self._sb3 = sb3 = import_extra("stable_baselines3", "sb3")
        self._discrete = isinstance(action_space, gym.spaces.Discrete)
        algorithm = algorithm or ("DQN" if self._discrete else "SAC")
        if isinstance(algorithm, str) and ":" in algorithm:
            algorithm = import_callable(algorithm)
        elif isinstance(algorithm, str) and algorithm.upper() in _ALGORITHMS:
            algorithm = getattr(sb3, algorithm.upper())
        off_policy = sb3.common.off_policy_algorithm.OffPolicyAlgorithm
        if not (isinstance(algorithm, type) and issubclass(algorithm, off_policy)):
            raise unknown("off-policy algorithm", str(algorithm), _ALGORITHMS)
        if taken := [name for name in options if name in _RUNNERS_OWN or "replay_buffer" in name]:
            raise ValueError(f"{taken[0]} is the experiment's to set, or its buffer's")
        spaces = _Spaces(observation_space, action_space)
        try:
            self.model = algorithm(
                policy, spaces, buffer_size=1, seed=seed % 2**32, device=device, **options
            )
        except AssertionError as error:  # how it refuses a space
            raise ValueError(str(error)) from error
        self.model.set_logger(sb3.common.logger.Logger(None, []))
        self._total_steps = total_steps
        self._shape = observation_space.shape or ()
        # SB3 turns images channels first, in its wrappers and in `predict`.
        self._transposes = self.model.observation_space.shape != self._shape

    @property
    def gamma(self) -> float:
        """The algorithm's discount."""
        return self.model.gamma

    def explore(self, obs: np.ndarray, step: int) -> Any:
        """The action that the algorithm's own `collect_rollouts` would take."""
        model = self.model
        model._last_obs = obs[None]
        action = model._sample_action(model.learning_starts, model.action_noise)[0][0]
        model.num_timesteps += 1
        model._update_current_progress_remaining(model.num_timesteps, self._total_steps)
        model._on_step()  # DQN lowers epsilon and copies its target network here.
        return action

    def act(self, obs: np.ndarray) -> np.ndarray:
        """The deterministic actions `[n, ...]` for observations `[n, ...]`."""
        return self.model.predict(obs, deterministic=True)[0]

    def learn(self, batch: Any) -> None:
        """One step of the algorithm's own `train`."""
        rows = Transitions(batch, self._shape, self.model.device)
        if (rows.weights() != 1).any():
            raise ValueError("the agent sb3 cannot use importance weights: replay uniformly")
        obs, next_obs = (rows[name].reshape(-1, *self._shape) for name in ("obs", "next_obs"))
        if self._transposes:
            obs, next_obs = obs.movedim(-1, 1), next_obs.movedim(-1, 1)
        actions = rows.matrix("action")
        if not self._discrete:  # Its critics take actions from -1 to 1.
            low, high = (
                actions.new_tensor(edge).flatten()
                for edge in (self.model.action_space.low, self.model.action_space.high)
            )
            actions = 2 * (actions - low) / (high - low) - 1
        discounts = rows.discount(self.gamma)[:, None]
        samples = self._sb3.common.type_aliases.ReplayBufferSamples(
            obs, actions, next_obs, (discounts == 0).float(), rows.vector("reward")[:, None],
            discounts,
        )  # fmt: skip
        self.model.replay_buffer = _OneBatch(samples)
        self.model.train(gradient_steps=1, batch_size=len(rows))


class _Spaces(gym.Env):
    """SB3 reads the spaces from an environment. It never steps this one."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space


@attrs.frozen
class _OneBatch:
    samples: Any

    def sample(self, batch_size: int, env: Any = None) -> Any:
        return self.samples
