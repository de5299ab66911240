"""Consecutive recorded steps: which are transitions, and where their episodes end."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from rlblocks.adapters.common import leaves, map_leaves
from rlblocks.adapters.observations import rows_that_differ

_CHUNK_ROWS = 4096
_CHUNK_BYTES = 1 << 24  # Bounds the copies made of a dataset that lives on disk.


@attrs.frozen(eq=False, kw_only=True)
class Steps:
    """Steps `[n, ...]` in time order, of one episode or of several.

    What follows step i is `next_obs[i]`, or without that `obs[i + 1]`. With `final_obs`, `obs` has
    one more row for that purpose. Otherwise no observation follows an episode's last step: it is
    left out, unless it is terminal.
    """

    where: str = ""
    obs: Any
    action: Any
    reward: np.ndarray | None
    next_obs: Any = None
    terminated: np.ndarray
    truncated: np.ndarray
    unexplained: np.ndarray | None = None  # Of `truncated`: ends that may be terminal instead.
    final_obs: bool = False
    only_obs: np.ndarray | None = None  # Rows that hold an episode's last observation, and no step.
    unmarked_gaps: Any = ()  # Rows at which it was cut, against what its flags say.
    zeros_after_end: bool = False  # A terminal step's unknown `next_obs`; else its own `obs`.

    def __len__(self) -> int:
        return len(self.terminated)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of one step, for each array."""
        parts = {"obs": self.obs, "action": self.action, "reward": self.reward}
        return {name: leaf.shape[1:] for name, leaf in named_leaves(parts) if leaf is not None}

    def spans(self) -> Iterator[slice]:
        size = sum(leaf.dtype.itemsize * np.prod(leaf.shape[1:]) for leaf in leaves(self.obs))
        rows = int(np.clip(_CHUNK_BYTES // max(size, 1), 1, _CHUNK_ROWS))
        return (slice(start, min(start + rows, len(self))) for start in range(0, len(self), rows))

    def cut_at_gaps(self, marks_limits: bool) -> "Steps":
        """Truncated where `next_obs` is not the following step's `obs`, and no flag says so."""
        found = np.zeros(len(self), bool)
        for span in self.spans() if self.next_obs is not None else ():
            start, stop = span.start, min(span.stop, len(self) - 1)
            if start < stop:
                reached = read(self.next_obs, slice(start, stop))
                resumed = read(self.obs, slice(start + 1, stop + 1))
                found[start:stop] = rows_that_differ(reached, resumed)
        found &= ~(self.terminated | self.truncated)
        # A few gaps are the time limits of data that marks none.
        surprising = found.sum() > (0 if marks_limits else len(self) / 2)
        gaps = np.flatnonzero(found) if surprising else ()
        return attrs.evolve(self, truncated=self.truncated | found, unmarked_gaps=gaps)

    def ending_in_observations(self, last: np.ndarray) -> "Steps":
        """Takes the rows `last` for no steps: a row's flags speak of the step that led to it."""
        last = last | (np.arange(len(self)) == len(self) - 1)

        def earlier(flags: np.ndarray) -> np.ndarray:
            return np.roll(flags, -1) & ~last

        terminated = earlier(self.terminated)
        return attrs.evolve(
            self,
            terminated=terminated,
            truncated=last | (earlier(last) & ~terminated),
            unexplained=None if self.unexplained is None else earlier(self.unexplained),
            only_obs=last,
        )

    def after_dummies(self) -> "Steps":
        """Takes each action and reward for those of the row before."""
        action, reward = (
            tree if tree is None else map_leaves(lambda leaf: np.roll(leaf, -1, axis=0), tree)
            for tree in (self.action, self.reward)
        )
        return attrs.evolve(self, action=action, reward=reward)

    def transitions(self) -> tuple[np.ndarray, np.ndarray]:
        """bool `[n]` each: the rows that are stored, and those stored as truncated."""
        truncated = self.truncated.copy()
        truncated[-1:] |= ~self.terminated[-1:]
        if self.next_obs is not None or self.final_obs:
            return np.ones(len(self), bool), truncated
        kept = ~(truncated & ~self.terminated if self.only_obs is None else self.only_obs)
        return kept, np.append(~kept[1:], False) & kept & ~self.terminated

    def require_readable(self) -> None:
        """Reads what lies on disk, so that damage shows before anything is written."""
        # Observations that have a `next_obs` were read to find the gaps.
        unread = leaves((self.action, self.obs) if self.next_obs is None else self.action)
        on_disk = tuple(leaf for leaf in unread if not isinstance(leaf, np.ndarray))
        for span in self.spans() if on_disk else ():
            read(on_disk, span)

    def chunks(self) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        """For each of the `spans`, its rows for a buffer and which of them to keep."""
        terminated, (kept, truncated) = self.terminated, self.transitions()
        followed = ~terminated | self.final_obs | (self.only_obs is not None)
        for span in self.spans():
            if self.next_obs is None:
                ahead = read(self.obs, slice(span.start, span.stop + 1))
                obs = read(ahead, slice(span.stop - span.start))
                next_obs = self._following(ahead, followed[span])
            else:
                obs, next_obs = read(self.obs, span), read(self.next_obs, span)
            rows = {
                "obs": obs,
                "action": read(self.action, span),
                **({} if self.reward is None else {"reward": self.reward[span]}),
                "next_obs": next_obs,
                "terminated": terminated[span],
                "truncated": truncated[span],
            }
            yield rows, kept[span]

    def _following(self, ahead: Any, followed: np.ndarray) -> Any:
        def of_leaf(leaf: np.ndarray) -> np.ndarray:
            values = leaf[np.minimum(np.arange(len(followed)) + followed, len(leaf) - 1)]
            if self.zeros_after_end:
                values[~followed] = 0
            return values

        return map_leaves(of_leaf, ahead)


def read(tree: Any, span: slice) -> Any:
    return map_leaves(lambda leaf: np.asarray(leaf[span]), tree)


def named_leaves(tree: Any, above: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, as in an HDF5 file."""
    if not isinstance(tree, Mapping | tuple):
        yield above, tree
        return
    for key, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from named_leaves(part, f"{above}/{key}" if above else str(key))


def require_rows(arrays: Mapping[str, Any], count: int, reason: str) -> None:
    for name, leaf in named_leaves(arrays):
        if len(leaf) != count:
            raise ValueError(f"{name!r} has {len(leaf)} rows, but {reason}")


def require_shapes(shapes: Mapping[str, Any], expected: Mapping[str, Any], source: str) -> None:
    for name in {**expected, **shapes}:
        if shapes.get(name) != expected.get(name):
            found, wanted = (
                f"has shape {list(each[name])}" if name in each else "is absent"
                for each in (shapes, expected)
            )
            raise ValueError(f"a step's {name!r} {found}, but in {source} it {wanted}")
