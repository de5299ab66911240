"""Stable-Baselines3: a `replay_buffer_class`, and a DQN with prioritized replay."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlblocks import Batch, Buffer, presets
from rlblocks.adapters.callers import Warner, calling_object
from rlblocks.adapters.common import (
    EpisodeWriter,
    feedback_column,
    fill_in_lock_step,
    info_columns,
    map_leaves,
    n_step_and_gamma,
    per_row,
    take,
    to_numpy,
    with_extra_fields,
)
from rlblocks.extras import import_extra

if TYPE_CHECKING:
    import stable_baselines3 as sb3
    from stable_baselines3.common import buffers, off_policy_algorithm, save_util, type_aliases
else:
    sb3 = import_extra("stable_baselines3", "sb3")
    buffers, type_aliases = sb3.common.buffers, sb3.common.type_aliases
    off_policy_algorithm, save_util = sb3.common.off_policy_algorithm, sb3.common.save_util

__all__ = ["PrioritizedDQN", "ReplayBuffer"]

_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
_HER_OPTIONS = {"n_sampled_goal", "goal_selection_strategy", "copy_info_dict"}


class ReplayBuffer(buffers.ReplayBuffer):
    """An rlblocks buffer, `self.buffer`, as the `replay_buffer_class` of DQN, SAC, TD3 or DDPG.

    The keyword-only arguments come from `replay_buffer_kwargs`.

    Args:
        preset: Builds the buffer, as `preset(buffer_size, **options)`: a preset, `Buffer` or a
            function of your own.
        n_steps: The horizon of the returns. Above 1 it needs the model's `gamma` among `options`.
        column: The priority column for the learner's errors; "surprise" if there is one.
        info_fields: Entries of each step's `info` to store as fields, such as "task".

    Raises:
        ValueError: For `optimize_memory_usage`, options of `HerReplayBuffer`, an unknown `column`,
            or (when sampling) a buffer that returns slices or frame stacks.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        preset: Callable[..., Buffer] = presets.fifo,
        n_steps: int = 1,
        column: str | None = None,
        info_fields: Sequence[str] = (),
        **options: Any,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError(
                "the rlblocks ReplayBuffer stores next_obs itself: leave out optimize_memory_usage"
            )
        if given := sorted(
            _HER_OPTIONS & options.keys() - inspect.signature(preset).parameters.keys()
        ):
            raise ValueError(
                f"{given} belong to SB3's HerReplayBuffer. For hindsight goals, pass "
                '"preset": presets.hindsight with "compute_reward", "strategy" and "share"'
            )
        # SB3 insists on its own base class, whose constructor would allocate a second buffer.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        if n_steps != 1:
            options["n_step"] = n_steps
        # SB3 saves the options with the model and builds from them again, so blocks stay unused.
        # A method, such as an environment's compute_reward, would take its whole object along.
        methods = {id(value): value for value in options.values() if inspect.ismethod(value)}
        self.buffer = preset(buffer_size, **copy.deepcopy(options, methods))
        self.column = feedback_column(self.buffer, column)
        self.info_fields = info_fields
        self._writer = EpisodeWriter(self.buffer, n_envs)
        self._warn = Warner()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _warn=Warner())  # Version 0.1 pickled none.

    def __getattr__(self, name: str) -> Any:
        if name in _ARRAYS:
            raise AttributeError(
                f"an rlblocks buffer has no array of {name} by position: "
                ".buffer.contents() has the stored transitions"
            )
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Stores one step of each environment; every argument is `[n_envs, ...]`."""
        count = len(infos)
        done = np.asarray(done, dtype=bool).reshape(count)
        timed_out = np.array([bool(info.get("TimeLimit.truncated")) for info in infos])
        truncated = done & timed_out & self.handle_timeout_termination
        rows = {
            "obs": self._conform(obs, count),
            "action": np.asarray(action, self.action_space.dtype).reshape(count, self.action_dim),
            "reward": np.asarray(reward, np.float32).reshape(count),
            "next_obs": self._conform(next_obs, count),
            "terminated": done & ~truncated,
            "truncated": truncated,
        }
        rows = with_extra_fields(rows, info_columns(infos, self.info_fields))
        if count != self._writer.stream_count:  # Loaded into a model with other environments.
            self._writer.restart(count)
        self._writer.write(rows, np.arange(count))
        self._advance(1)

    def fill_from(self, source: Any, /, **fields: Any) -> int:
        """Adds the transitions of one of SB3's own buffers, oldest first, and returns their number.

        Args:
            source: The buffer, or the file that `save_replay_buffer` wrote. That is a pickle, so
                open only a file that you trust.
            fields: A value for each of `info_fields`, such as `task=0`.

        Raises:
            TypeError: If `source` is not one of SB3's own replay buffers.
            ValueError: If its shapes are not this buffer's, or `fields` are not `info_fields`.
        """
        if isinstance(source, str | os.PathLike):
            source = save_util.load_from_pkl(os.fspath(source))
        if isinstance(source, ReplayBuffer) or not isinstance(source, buffers.ReplayBuffer):
            raise TypeError(
                f"fill_from takes one of SB3's own replay buffers, got {type(source)}; the model's "
                "load_replay_buffer opens a saved rlblocks buffer"
            )
        ours, theirs = ((each.obs_shape, each.action_dim) for each in (self, source))
        if ours != theirs:
            raise ValueError(
                f"the source's shape of observations and size of actions are {theirs}, "
                f"but this buffer's are {ours}"
            )
        if fields.keys() != set(self.info_fields):
            raise ValueError(
                f"give one value for each of info_fields, {list(self.info_fields)}; "
                f"got {list(fields)}"
            )
        size, width = source.buffer_size, source.n_envs
        times = np.arange(source.pos)
        if source.full:  # With optimize_memory_usage, the newest next_obs replaced the oldest obs.
            times = np.arange(source.pos + source.optimize_memory_usage, source.pos + size) % size

        def read(positions: np.ndarray) -> dict[str, Any]:
            time, env = at = np.divmod(positions, width)
            if source.optimize_memory_usage:
                next_obs = take(source.observations, ((time + 1) % size, env))
            else:
                next_obs = take(source.next_observations, at)
            done = source.dones[at] != 0
            truncated = done & (source.timeouts[at] != 0 if hasattr(source, "timeouts") else False)
            rows = {
                "obs": self._conform(take(source.observations, at), len(time)),
                "action": np.asarray(source.actions[at], self.action_space.dtype),
                "reward": source.rewards[at],
                "next_obs": self._conform(next_obs, len(time)),
                "terminated": done & ~truncated,
                "truncated": truncated,
            }
            return with_extra_fields(rows, {k: per_row(v, len(time)) for k, v in fields.items()})

        count = fill_in_lock_step(self.buffer, read, times[:, None] * width + np.arange(width))
        self._advance(count // self.n_envs)
        return count

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """SB3's samples.

        Warns once if the model has another `gamma` than the buffer, or if the buffer expects errors
        back, which this cannot give.
        """
        _, gamma = n_step_and_gamma(self.buffer)
        if gamma is not None and (model := calling_object(off_policy_algorithm.OffPolicyAlgorithm)):
            self._warn.compare_gammas(gamma, model.gamma, model)
        if self.column is not None:
            self._warn(
                f"this buffer ranks rows by {self.column!r}, but the learner neither writes it nor "
                "applies importance weights: use rlblocks.adapters.sb3.PrioritizedDQN, or a "
                "preset that needs no feedback, such as fifo or reservoir"
            )
        return self.to_samples(self._draw(batch_size), env)

    def to_samples(self, batch: Batch, env: Any = None) -> Any:
        """A batch of `self.buffer` as SB3's samples, normalized by the `VecNormalize` `env`."""
        obs, next_obs, reward = batch["obs"], batch["next_obs"], batch["reward"]
        shapes = map_leaves(lambda leaf: list(leaf.shape[1:]), obs)
        expected = self._for_each_key(lambda space, shape: list(shape))
        if shapes != expected:
            raise ValueError(
                f"the policy takes observations of shape {expected}, but the buffer returns "
                f"{shapes}: SB3 cannot use slices or frame_stack (use VecFrameStack)"
            )
        if env is not None:
            obs = env.normalize_obs(map_leaves(to_numpy, obs))
            next_obs = env.normalize_obs(map_leaves(to_numpy, next_obs))
            # The clip is meant for one reward, so a sum of n may reach n times as far.
            horizon, _ = n_step_and_gamma(self.buffer)
            reward = env.normalize_reward(to_numpy(reward) / horizon) * horizon
        is_dict = isinstance(obs, dict)
        kind = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
        return kind(
            observations=self._deliver(obs),
            actions=self._deliver(batch["action"]),
            next_observations=self._deliver(next_obs),
            dones=self._deliver(batch["terminated"]).float()[:, None],
            rewards=self._deliver(reward)[:, None],
            discounts=self._deliver(batch["discount"])[:, None] if "discount" in batch else None,
        )

    def reset(self) -> None:
        """Empties the buffer."""
        super().reset()
        self._writer.warm_up.clear()

    def _draw(self, batch_size: int) -> Batch:
        return self._writer.warm_up.sample(batch_size)

    def _advance(self, steps: int) -> None:
        """Keeps `pos` and `full`, from which SB3 reports the size."""
        laps, self.pos = divmod(self.pos + steps, self.buffer_size)
        self.full = self.full or laps > 0

    def _for_each_key(self, function: Callable[..., Any], *values: Any) -> Any:
        """Calls `function(space, shape, *values)` for the observation, or each entry of a Dict."""
        space: Any = self.observation_space
        shape: Any = self.obs_shape
        if not isinstance(shape, dict):
            return function(space, shape, *values)
        return {key: function(space[key], shape[key], *(v[key] for v in values)) for key in shape}

    def _conform(self, obs: Any, count: int) -> Any:
        return self._for_each_key(
            lambda space, shape, leaf: np.asarray(leaf, space.dtype).reshape(count, *shape), obs
        )

    def _deliver(self, value: Any) -> Any:
        return map_leaves(lambda leaf: torch.as_tensor(leaf, device=self.device), value)


class PrioritizedDQN(sb3.DQN):
    """SB3's DQN, with the loss weighted and each absolute TD error written back as surprise.

    It takes DQN's arguments. The buffer is `presets.prioritized` unless `replay_buffer_kwargs`
    names another preset, and `n_steps` and `gamma` reach it by themselves.

    Args:
        final_beta: The sampler's beta moves linearly to this over `learn`. None leaves it alone.

    Raises:
        TypeError: If `replay_buffer_class` is not this module's `ReplayBuffer` or a subclass.
        ValueError: When training, if the buffer has another `gamma` than the model.
    """

    replay_buffer: ReplayBuffer

    def __init__(self, *args: Any, final_beta: float | None = 1.0, **kwargs: Any) -> None:
        self.final_beta = final_beta
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        self.replay_buffer_class = self.replay_buffer_class or ReplayBuffer
        _require_our_class(self.replay_buffer_class)
        given, n_steps = self.replay_buffer_kwargs, self.n_steps
        options = {"preset": presets.prioritized, "n_steps": n_steps, **given}
        if options["n_steps"] != 1 or "n_step" in options:
            options.setdefault("gamma", self.gamma)
        # With n_steps above 1, SB3 would warn that a custom buffer ignores it.
        self.replay_buffer_kwargs, self.n_steps = options, 1
        super()._setup_model()
        self.replay_buffer_kwargs, self.n_steps = given, n_steps
        self._first_beta = getattr(self.replay_buffer.buffer.sampler, "beta", None)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Takes `gradient_steps` steps, and writes each batch's errors back."""
        _require_our_class(type(self.replay_buffer))  # load_replay_buffer takes any kind.
        _, gamma = n_step_and_gamma(self.replay_buffer.buffer)
        if gamma not in (None, self.gamma):
            raise ValueError(f"the buffer has gamma={gamma}, but the model has {self.gamma}")
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        self._anneal_beta()
        losses = [self._gradient_step(batch_size) for _ in range(gradient_steps)]
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", torch.stack(losses).mean().item())

    def _anneal_beta(self) -> None:
        sampler: Any = self.replay_buffer.buffer.sampler
        if self.final_beta is None or self._first_beta is None or not hasattr(sampler, "beta"):
            return
        remaining = max(self._current_progress_remaining, 0.0)  # The last rollout overshoots.
        sampler.beta = self.final_beta + (self._first_beta - self.final_beta) * remaining
        self.logger.record("train/beta", sampler.beta)

    def _gradient_step(self, batch_size: int) -> torch.Tensor:
        replay = self.replay_buffer
        batch = replay._draw(batch_size)
        data = replay.to_samples(batch, self._vec_normalize_env)
        discounts = self.gamma if data.discounts is None else data.discounts
        with torch.no_grad():
            best_next = self.q_net_target(data.next_observations).amax(dim=1, keepdim=True)
            target = (data.rewards + (1 - data.dones) * discounts * best_next).squeeze(1)
        value = self.q_net(data.observations).gather(1, data.actions.long()).squeeze(1)
        row_losses = torch.nn.functional.smooth_l1_loss(value, target, reduction="none")
        loss = (row_losses * batch.weights.to(self.device)).mean()

        self.policy.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        if replay.column is not None:
            replay.buffer.update_items(batch.ids, {replay.column: (target - value.detach()).abs()})
        return loss.detach()


def _require_our_class(kind: type) -> None:
    if not issubclass(kind, ReplayBuffer):
        raise TypeError(
            f"PrioritizedDQN needs rlblocks.adapters.sb3.ReplayBuffer as its buffer, got {kind}. "
            "To take over SB3's own saved buffer, call model.replay_buffer.fill_from(path)"
        )
