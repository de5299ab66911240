"""Stable-Baselines3: a `replay_buffer_class`, and a DQN that uses priorities.

SB3 has no hook by which a buffer sees its model. So importing this module wraps
`OffPolicyAlgorithm._setup_model` and watches what is assigned to `replay_buffer`. Neither changes
anything for a model with another buffer.
"""

from __future__ import annotations

import copy
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlblocks import Batch, Buffer, NStep, presets
from rlblocks.adapters.common import (
    EpisodeWriter,
    fill_in_lock_step,
    info_columns,
    map_leaves,
    per_row,
    take,
    to_numpy,
    with_extra_fields,
)
from rlblocks.adapters.discounting import Watch, n_step_and_gamma, require_gamma
from rlblocks.adapters.feedback import feedback_column, no_errors
from rlblocks.adapters.stacks import frames_of
from rlblocks.adapters.trainer_buffer import TrainerBuffer
from rlblocks.extras import import_extra

if TYPE_CHECKING:
    import stable_baselines3 as sb3
    from stable_baselines3.common import buffers, save_util, type_aliases
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
else:
    sb3 = import_extra("stable_baselines3", "sb3")
    buffers, type_aliases = sb3.common.buffers, sb3.common.type_aliases
    save_util = sb3.common.save_util
    OffPolicyAlgorithm = sb3.common.off_policy_algorithm.OffPolicyAlgorithm

__all__ = ["PrioritizedDQN", "ReplayBuffer"]

_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
_HER_OPTIONS = {"n_sampled_goal", "goal_selection_strategy", "copy_info_dict"}
_NO_STACKS = "SB3 cannot use slices or frame_stack (use VecFrameStack)"


class ReplayBuffer(TrainerBuffer, buffers.ReplayBuffer):
    """An rlblocks buffer, `self.buffer`, as the `replay_buffer_class` of an off-policy algorithm.

    The keyword-only arguments come from `replay_buffer_kwargs`.

    Args:
        preset: Builds the buffer, as `preset(buffer_size, **options)`: a preset, `Buffer` or a
            function of your own.
        n_steps: The horizon of the returns. The model passes its own, and its `gamma`.
        column: The priority column for the learner's errors; "surprise" if there is one.
        info_fields: Entries of each step's `info` to store as fields, such as "task".

    Raises:
        ValueError: For `optimize_memory_usage`, options of `HerReplayBuffer`, an unknown `column`,
            a buffer that returns slices or frame stacks, or one with another horizon than its
            model, or that sums its returns with another `gamma`.
    """

    _model: weakref.ref[Any] | None = None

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
        if frames_of(self.buffer) or getattr(self.buffer.sampler, "slice_reader", None):
            raise ValueError(_NO_STACKS)
        self.column = feedback_column(self.buffer, column)
        self.info_fields = info_fields
        self._writer = EpisodeWriter(self.buffer, n_envs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None}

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
        """SB3's samples, normalized by the `VecNormalize` `env`.

        They have no place for importance weights, so rows are repeated or left out by those.

        Raises:
            ValueError: If the buffer's `gamma` or horizon is not the model's, or if it expects
                errors back and gets none.
        """
        model = self._model() if self._model else None
        if model is not None:
            self._require_fit(model)
        batch = self._draw(batch_size)
        if self.column is not None and not isinstance(model, PrioritizedDQN):
            advice = "train with rlblocks.adapters.sb3.PrioritizedDQN"
            if model is not None:
                raise no_errors(self.column, advice)
            self._feedback.drawn(self.buffer, self.column, batch.ids, advice)
        return self.to_samples(_resampled(batch), env)

    def to_samples(self, batch: Batch, env: Any = None) -> Any:
        """A batch of `self.buffer` as SB3's samples, normalized by the `VecNormalize` `env`."""
        obs, next_obs, reward = batch["obs"], batch["next_obs"], batch["reward"]
        shapes = map_leaves(lambda leaf: list(leaf.shape[1:]), obs)
        expected = self._for_each_key(lambda space, shape: list(shape))
        if shapes != expected:
            raise ValueError(
                f"the policy takes observations of shape {expected}, but the buffer returns "
                f"{shapes}: {_NO_STACKS}"
            )
        horizon, gamma = n_step_and_gamma(self.buffer)
        if env is not None:
            obs = env.normalize_obs(map_leaves(to_numpy, obs))
            next_obs = env.normalize_obs(map_leaves(to_numpy, next_obs))
            # The clip is meant for one reward, so a sum of n may reach n times as far.
            reward = env.normalize_reward(to_numpy(reward) / horizon) * horizon
        rewards, discounts = self._deliver(reward).reshape(-1, 1), None
        dones = self._deliver(batch["terminated"]).float().reshape(-1, 1)
        if "discount" in batch and (gamma is None or horizon > 1):  # Else the model's gamma holds.
            discounts = self._deliver(batch["discount"]).reshape(-1, 1)
        if discounts is not None and gamma is not None:
            watch = Watch(gamma, "multiply by the samples' `discounts`, in place of gamma")
            rewards, dones = watch.reward(rewards), watch.flag(dones)
            discounts = watch.discount(discounts)
        is_dict = isinstance(obs, dict)
        kind = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
        return kind(
            observations=self._deliver(obs),
            actions=self._deliver(batch["action"]),
            next_observations=self._deliver(next_obs),
            dones=dones,
            rewards=rewards,
            discounts=discounts,
        )

    def reset(self) -> None:
        """Empties the buffer."""
        super().reset()
        self._writer.warm_up.clear()

    def _require_fit(self, model: Any) -> None:
        n_step, gamma = n_step_and_gamma(self.buffer)
        # SB3 lets replay_buffer_kwargs set the horizon of a model that leaves its own at 1.
        wanted = model.n_steps if model.n_steps != 1 else getattr(model, "_given_horizon", 1)
        if n_step != wanted:
            raise ValueError(
                f"the buffer has n_step={n_step}, but the model has n_steps={wanted}: "
                "give both the same"
            )
        if gamma is not None and n_step > 1:
            require_gamma(gamma, model.gamma, "the model")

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


def _resampled(batch: Batch) -> Batch:
    """Each row in proportion to its weight, so that a plain mean is the weighted one on average."""
    if (batch.weights == batch.weights[0]).all():
        return batch
    return batch[torch.multinomial(batch.weights, len(batch), replacement=True)]


def _is_ours(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, ReplayBuffer)


def _with_returns_of(model: Any) -> dict[str, Any]:
    """Its `replay_buffer_kwargs`, with its horizon and gamma where the preset has room for them."""
    options = dict(model.replay_buffer_kwargs)
    if any(isinstance(reader, NStep) for reader in options.get("readers", ())):
        return options
    parameters = inspect.signature(options.get("preset", presets.fifo)).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if (takes_any or "n_step" in parameters) and "n_step" not in options:
        options.setdefault("n_steps", model.n_steps)
    horizon = options.get("n_step", options.get("n_steps", model.n_steps))
    if (takes_any or "gamma" in parameters) and horizon != 1:
        options.setdefault("gamma", model.gamma)
    return options


_their_setup = OffPolicyAlgorithm._setup_model


@functools.wraps(_their_setup)
def _setup_model(model: Any) -> None:
    """Builds our buffer with the model's `n_steps` and `gamma`."""
    if not _is_ours(model.replay_buffer_class):
        return _their_setup(model)
    given, n_steps = model.replay_buffer_kwargs, model.n_steps
    # With n_steps above 1, SB3 would warn that a custom buffer ignores it.
    model.replay_buffer_kwargs, model.n_steps = _with_returns_of(model), 1
    _their_setup(model)
    model.replay_buffer_kwargs, model.n_steps = given, n_steps
    replay = model.replay_buffer
    replay._model = weakref.ref(model)
    model._given_horizon = n_step_and_gamma(replay.buffer)[0] if n_steps == 1 else 1
    if not model.num_timesteps:  # A trained model loads anyway, and raises if it trains on.
        replay._require_fit(model)
    return None


class _Assignment:
    """Shows the model to a buffer that is loaded or assigned. Reading finds the plain attribute."""

    def __set__(self, model: Any, replay: Any) -> None:
        if isinstance(replay, ReplayBuffer):
            if vars(model).get("replay_buffer") is not None:
                replay._require_fit(model)
            replay._model = weakref.ref(model)
        vars(model)["replay_buffer"] = replay


OffPolicyAlgorithm._setup_model = _setup_model  # type: ignore[method-assign, assignment]
OffPolicyAlgorithm.replay_buffer = _Assignment()  # type: ignore[assignment]


class PrioritizedDQN(sb3.DQN):
    """SB3's DQN, with the loss weighted and each absolute TD error written back as surprise.

    The buffer is `presets.prioritized` unless `replay_buffer_kwargs` names another preset.

    Args:
        final_beta: The sampler's beta moves linearly to this over `learn`. None leaves it alone.

    Raises:
        TypeError: If the buffer is not this module's `ReplayBuffer` or a subclass.
    """

    replay_buffer: ReplayBuffer

    def __init__(self, *args: Any, final_beta: float | None = 1.0, **kwargs: Any) -> None:
        self.final_beta = final_beta
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        self.replay_buffer_class = self.replay_buffer_class or ReplayBuffer
        self._require_ours(self.replay_buffer_class)
        self.replay_buffer_kwargs = {"preset": presets.prioritized, **self.replay_buffer_kwargs}
        super()._setup_model()
        self._first_beta = getattr(self.replay_buffer.buffer.sampler, "beta", None)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Takes `gradient_steps` steps, and writes each batch's errors back."""
        self._require_ours(type(self.replay_buffer))
        self.replay_buffer._require_fit(self)
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        self._anneal_beta()
        losses = [self._gradient_step(batch_size) for _ in range(gradient_steps)]
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", torch.stack(losses).mean().item())

    def _require_ours(self, kind: type) -> None:
        if not _is_ours(kind):
            raise TypeError(
                f"PrioritizedDQN needs rlblocks.adapters.sb3.ReplayBuffer as its buffer, got "
                f"{kind}. To take over SB3's own saved buffer, call replay_buffer.fill_from(path) "
                "on a new model"
            )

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
