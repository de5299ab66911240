"""A mapping of arrays as steps: what each key is for, and what the flags say together."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlblocks.adapters.common import leaves
from rlblocks.adapters.offline.files import as_tree, entry, top_names
from rlblocks.adapters.offline.steps import Steps, named_leaves, require_rows, require_shapes

# The names that each thing goes by. Of a field the first that is present counts, of a flag all.
NAMES = {
    "obs": ("observations", "observation", "obs"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "new_obs", "obs_next"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "terminated": (
        "terminals",
        "terminations",
        "terminated",
        "terminal",
        "terminateds",
        "is_terminal",
    ),
    "truncated": ("timeouts", "truncations", "truncated", "timeout", "truncateds"),
    "ended": ("dones", "done", "dones_float", "episode_terminals", "is_last"),
    "began": ("episode_starts", "is_first"),
    "episode": ("eps_id", "episode_id", "episode_ids", "episode_index"),
}


class Arrays:
    """Arrays by their names in lower case. Each is read once: an .npz unpacks it at every `[]`."""

    def __init__(
        self, group: Mapping[str, Any], declared: Mapping[str, Any], one_episode: bool = False
    ) -> None:
        self._spelled = {name.lower(): name for name in top_names(group)}
        self.names = list(self._spelled)
        self._group, self._declared, self._one_episode = group, declared, one_episode
        self._read: dict[str, Any] = {}
        self._count, self._reason = 0, ""  # The number of steps and its source; `steps` sets both.

    def as_one_episode(self) -> "Arrays":
        return Arrays(self._group, self._declared, one_episode=True)

    def keys(self, role: str) -> list[str]:
        return [name for name in NAMES[role] if name in self._spelled]

    def has(self, *roles: str) -> bool:
        """Whether it has any of them."""
        return any(map(self.keys, roles))

    def has_flags(self) -> bool:
        return self.has("terminated", "truncated", "ended", "began") or self.has_masks()

    def has_final_obs(self) -> bool:
        """Whether there is one more observation than there are actions."""
        obs, action = (len(leaves(self.field(role))[0]) for role in ("obs", "action"))
        return obs == action + 1 and not self.has("next_obs")

    def has_masks(self) -> bool:
        """Whether `masks` is 0 at terminal steps, as in jaxrl and OGBench, and nothing else."""
        if "masks" not in self.names or (self.has("terminated") and self.has("truncated")):
            return False
        masks = self._entry("masks")
        one_a_step = np.ndim(masks) > 0 and np.shape(masks)[1:] in ((), (1,))
        return one_a_step and bool(np.isin(masks, (0, 1)).all())

    def require(self, *roles: str, advice: str = "") -> None:
        if "next" in self.names and isinstance(self._entry("next"), Mapping):
            raise ValueError(
                "the steps' outcomes lie under 'next', as TorchRL's do: pass them to the extend of "
                "rlblocks.adapters.torchrl.ReplayBuffer"
            )
        if missing := [NAMES[role][0] for role in roles if not self.has(role)]:
            shown = f"{self.names[:20]}{' and more' * (len(self.names) > 20)}"
            raise ValueError(f"the dataset lacks {missing}; it has {shown}{advice}")

    def field(self, role: str) -> Any:
        if not self.has(role):
            return None
        key = self.keys(role)[0]
        value = self._entry(key)
        if isinstance(value, tuple) and not self._one_episode and self._is_by_row(value):
            value = list(value)
        return as_tree(value, key, self._declared.get(role))

    def _is_by_row(self, value: tuple[Any, ...]) -> bool:
        """As `zip(*rows)` gives, and not the parts of a nested field."""
        flags = [*self.keys("terminated"), *self.keys("ended"), "masks"]
        return flags[0] in self.names and len(value) == len(self._entry(flags[0]))

    def steps(self) -> Steps:
        obs, action, reward, next_obs = map(self.field, ("obs", "action", "reward", "next_obs"))
        counted = "action" if reward is None else "reward"
        self._count = count = len(leaves(action if reward is None else reward)[0])
        self._reason = f"{self.keys(counted)[0]!r} has {count}"
        final_obs = self._one_episode and next_obs is None and len(leaves(obs)[0]) > count
        needs = f", so it needs {count} or, with the last observation, {count + 1}"
        with_need = self._reason + needs * (self._one_episode and next_obs is None)
        require_rows({self.keys("obs")[0]: obs}, count + final_obs, with_need)
        for role, tree in ("action", action), ("reward", reward), ("next_obs", next_obs):
            require_rows(dict.fromkeys(self.keys(role)[:1], tree), count, self._reason)
        if next_obs is not None:
            key = self.keys("next_obs")[0]
            shapes, expected = (
                {name: leaf.shape[1:] for name, leaf in named_leaves(tree, key)}
                for tree in (next_obs, obs)
            )
            require_shapes(shapes, expected, repr(self.keys("obs")[0]))
        if reward is not None:  # Minari's may be vectors
            reward = np.asarray(reward) if final_obs else _column(reward, self.keys("reward")[0])
        terminated, truncated, unexplained = self._ends()
        if not final_obs:
            truncated &= ~terminated
        return Steps(
            obs=obs,
            action=action,
            reward=reward,
            next_obs=next_obs,
            terminated=terminated,
            truncated=truncated,
            unexplained=unexplained,
            final_obs=final_obs,
        )

    def _ends(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The steps that are terminated, truncated, and of those the unexplained."""
        stated, limited, ended = map(self.flag, ("terminated", "truncated", "ended"))
        marked = stated | limited | ended
        marked[:-1] |= self.flag("began")[1:]
        stops = marked | self._changes_of_episode(marked)
        # Stable-Baselines' expert files, which have the returns, hold only whole episodes.
        stops[-1:] |= self._one_episode or "episode_returns" in self.names
        terminated, unexplained = stated, None
        if self.has_masks():
            terminated = ~self.flags("masks") & ~limited
        elif not self.has("terminated", "truncated"):
            unexplained = ended if self.has("ended") else stops
        elif not self.has("terminated"):
            terminated = ended & ~limited
        return terminated, limited | (stops & ~terminated), unexplained

    def _changes_of_episode(self, marked: np.ndarray) -> np.ndarray:
        """bool `[n]`: the rows after which the episode's id is another."""
        changes = np.zeros(self._count, bool)
        for key in filter(lambda key: np.size(self._entry(key)) > 1, self.keys("episode")):
            ids = self.column(key)
            changes[:-1] |= ids[1:] != ids[:-1]
            if self.has("next_obs"):
                continue
            interrupted = set()
            for row in [*np.flatnonzero(changes), len(ids) - 1]:
                if ids[row] in interrupted:
                    raise ValueError(
                        f"by {key!r}, episode {ids[row]} goes on at row {row} after another, and "
                        "there are no next observations; sort the rows by episode"
                    )
                if not marked[row]:
                    interrupted.add(ids[row])
        return changes

    def flag(self, role: str) -> np.ndarray:
        return np.any([np.zeros(self._count, bool), *map(self.flags, self.keys(role))], axis=0)

    def flags(self, key: str) -> np.ndarray:
        value = self._entry(key)
        if self._one_episode and np.ndim(value) == 0:
            return (np.arange(self._count) == self._count - 1) & as_flags([np.asarray(value)], key)
        flags = as_flags(value, key)
        require_rows({key: flags}, self._count, self._reason)
        return flags

    def column(self, key: str) -> np.ndarray:
        values = _column(self._entry(key), key)
        require_rows({key: values}, self._count, self._reason)
        return values

    def _entry(self, key: str) -> Any:
        if key not in self._read:
            self._read[key] = entry(self._group, self._spelled[key])
        return self._read[key]


def _column(values: Any, key: str) -> np.ndarray:
    values = as_tree(list(values) if isinstance(values, tuple) else values, key)
    if isinstance(values, dict) or values.shape[1:] not in ((), (1,)):
        got = list(values if isinstance(values, dict) else values.shape)
        raise ValueError(f"{key!r} must have shape [n] or [n, 1], got {got}")
    return np.asarray(values).reshape(-1)


def as_flags(values: Any, key: str) -> np.ndarray:
    column = _column(values, key)
    if len(odd := np.flatnonzero((column != 0) & (column != 1))):
        raise ValueError(f"{key!r} must hold only 0 and 1, but row {odd[0]} holds {column[odd[0]]}")
    return column.astype(bool)
