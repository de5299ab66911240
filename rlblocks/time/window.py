"""The steps around some rows, which is all that a reader sees."""

import functools
import operator
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.checks import one_of, real_number, whole_number
from rlblocks.indexes.episodes import episode_order
from rlblocks.kernels import torch_kernels
from rlblocks.kernels.structures import ANY, FINAL, FUTURE
from rlblocks.state.state import State
from rlblocks.state.steps import Steps
from rlblocks.state.time_fields import TimeFields
from rlblocks.storage.indexing import can_look_at, take
from rlblocks.storage.inputs import as_integers
from rlblocks.storage.nesting import Key, flatten, is_flat, label, nest, path

_PICKS = {"future": FUTURE, "final": FINAL, "episode": ANY, "geometric": FUTURE}
_ALL = slice(None)


class Window:
    """The steps around each of `count` rows, as they were added.

    `window[name]` copies a field for every step. The methods each take one kernel, and read no
    more than they return. A name may be the path of a nested field, as a tuple. A field that the
    steps lack raises a `KeyError`, and a step beyond the reader's `before` and `after` a
    `ValueError`.

    Attributes:
        before, after: The reader's own; a row's step is at index `before`.
        names: What the steps call `obs`, `reward` and the other usual fields.
    """

    __slots__ = (
        *("_centre", "_changed", "_count", "_covered", "_end", "_is_flat", "_kernels", "_lead"),
        *("_made", "_places", "_prefix", "_read_rows", "_replaced", "_slice_ids", "_stacked"),
        *("_state", "_steps", "after", "before", "names"),
    )

    def __init__(
        self,
        state: State | None,
        kernels: ModuleType,
        steps: Steps,
        time: TimeFields,
        places: Tensor,
        centre: int,
        count: int,
    ) -> None:
        """`places` `[steps, count]` are slots of `steps`, and row `centre` has the rows' own.

        Without a `state`, this is a trial on made-up steps.
        """
        self._state, self._kernels, self._steps = state, kernels, steps
        self._places, self._centre, self._count = places, centre, count
        self.names = time
        self.before = self.after = self._end = self._lead = 0
        self._covered: tuple[str, ...] = ()
        self._replaced: tuple[str, ...] = ()  # the nested fields that readers returned whole
        self._prefix: str | None = None
        self._stacked = self._is_flat = False  # the second: whether no field is nested
        self._made: Iterable[Key] = ()  # the fields that readers returned or relabelled
        self._changed: dict[Key, Tensor] | None = None  # relabelled fields `[count, steps, ...]`
        self._slice_ids: Tensor | None = None  # once they are read with the steps
        self._read_rows: Callable[[Window], dict[Key, Any]] | None = None

    @property
    def _device(self) -> torch.device:
        return self._places.device

    @property
    def count(self) -> int:
        """How many rows there are."""
        return self._count

    @property
    def fields(self) -> list[str]:
        """The names of the steps' fields."""
        return self._steps.names.copy()

    def __contains__(self, name: Key) -> bool:
        return name in self._steps.paths

    __iter__ = None

    def __getitem__(self, name: Key) -> Any:
        """`[count, before + 1 + after, ...]`. Past an episode's edge the edge's step repeats."""
        start, stop = self._centre - self.before, self._centre + self.after + 1
        return self._read(self._by_row(), name, slice(start, stop))

    @property
    def real(self) -> Tensor:
        """bool `[count, before + 1 + after]`: false past an episode's edge."""
        places, centre = self._places, self._centre
        moves = places[1:] != places[:-1]
        real = torch.cat([moves[:centre], moves.new_ones(1, self.count), moves[centre:]])
        if self._lead and self.before:  # a burn-in step counts only if its own window is held
            real &= real.cumsum(0) > self._positions(places).clamp(max=self._lead)
        return real[centre - self.before : centre + self.after + 1].T.contiguous()

    @property
    def positions(self) -> Tensor:
        """int64 `[count, before + 1 + after]`: each step's number in its episode, from 0."""
        return self._positions(self._by_row())

    @property
    def ids(self) -> Tensor:
        """int64 `[count, before + 1 + after]`: each step's id, and -1 where it is not `real`.

        Raises `ValueError` for steps that are joined on write, which have none.
        """
        if self._state is None:
            return torch.full_like(self._by_row(), -1)
        if self._steps.ids is None:
            raise ValueError('only steps that are joined on read have ids: pass join="read"')
        return take(self._steps.ids, self._by_row()).masked_fill_(~self.real, -1)

    def at(self, name: Key, offset: int | Tensor = 0) -> Any:
        """`[count, ...]`: the field at one step, which is `window[name][:, before + offset]`.

        Integers `[count]` give each row an offset of its own; off the CPU those are clamped to the
        window. `pick` reads beyond it.
        """
        if not isinstance(offset, Tensor) or not offset.ndim:
            self._require(-offset, offset)
            step = self._centre + offset
            return self._read(self._places, name, step, _ALL, int(step))
        offsets = self._offsets(offset)
        if can_look_at(offsets) and self._count:
            self._require(-int(offsets.min()), int(offsets.max()))
        steps = offsets.clamp(-self.before, self.after) + self._centre
        rows = torch.arange(self._count, device=self._device)
        return self._read(self._places[steps, rows], name, steps, rows)

    def discounted_sum(self, name: str, gamma: float, steps: int) -> Any:
        """`[count, ...]`: the sum of `gamma ** i` times the field, over up to `steps` real steps.

        It starts at the row's own. Where the field and `terminated` have an axis of agents, each
        agent's sum ends with its termination. The result is at least float32.
        """
        if type(steps) is not int or not 0 <= steps - 1 <= self.after or type(gamma) is not float:
            steps, gamma = self._steps_ahead(steps), real_number("gamma", gamma)
        sums, kernels, storage, places = {}, self._kernels, self._steps.storage, self._places
        for key, stop in self._steps.summed(name, self.names.terminated):
            if self._changed:
                kernels, storage, places = self._source(key, stop)
            sums[key] = kernels.discounted_sum(
                storage, key, places, self._centre, steps, gamma, stop
            )
        return sums[name] if name in sums else nest(sums)[name]

    def discount(self, gamma: float, steps: int) -> Tensor:
        """float32: `gamma ** k` for the k real ones of `steps` steps; 0 if one terminates.

        It has the reward's shape, `[count, ...]`, so that the two broadcast. With a flag for each
        agent and one reward for all, it has the flag's.
        """
        if type(steps) is not int or not 0 <= steps - 1 <= self.after or type(gamma) is not float:
            steps, gamma = self._steps_ahead(steps), real_number("gamma", gamma)
        source, flag = self._steps, self.names.terminated
        if flag not in source.fields or source.fields[flag].dtype is None:
            source.keys_of(flag)
            raise ValueError(f"field {flag!r} must hold numbers or bools, and no objects")
        kernels, storage, places = self._kernels, source.storage, self._places
        if self._changed:
            kernels, storage, places = self._source(flag)
        discount = kernels.discount(storage, flag, places, self._centre, steps, gamma)
        reward = source.fields.get(self.names.reward)
        if reward and reward.shape and reward.shape[: discount.ndim - 1] == discount.shape[1:]:
            axes = (*discount.shape, *[1] * (len(reward.shape) + 1 - discount.ndim))
            return discount.view(axes).expand(self._count, *reward.shape).contiguous()
        return discount

    def cover(self, steps: int, fields: Iterable[str], prefix: str | None = None) -> None:
        """Makes the row end at the last real one of `steps` steps, and take `fields` from there.

        Fields whose names begin with any `prefix` come from there too. A field that a reader
        returns takes precedence. Only one reader may do this.
        """
        if type(steps) is not int or not 0 <= steps - 1 <= self.after:
            steps = self._steps_ahead(steps)
        if type(prefix) is not str and prefix is not None:
            raise TypeError(f"prefix must be the start of fields' names, got {prefix!r}")
        if self._end or self._stacked:
            raise ValueError(
                "only one reader may cover several steps, and it must be listed before any that "
                "looks ahead and calls stacks"
            )
        self._end, self._covered, self._prefix = steps - 1, tuple(fields), prefix

    def stack(self, name: Key, steps: int) -> Any:
        """`[count, steps, ...]`: the field at the steps up to the row's own, oldest first."""
        return self._stacks(name, None, steps, 0)[0]

    def stacks(self, name: Key, next_name: Key, steps: int) -> tuple[Any, Any]:
        """The `stack`, and the one a step after the row's end, with that step's `next_name` last.

        A row ends at its own step, unless a reader made it `cover` several.
        """
        self._stacked = True
        return self._stacks(name, next_name, steps, self._end)

    def random(self) -> Tensor:
        """float64 `[count]` in [0, 1), from the table's own stream."""
        if self._state is None:
            return self._places.new_zeros(self.count, dtype=torch.float64)
        return self._state.kernels.random(self._state.ledger, self.count)

    def pick(self, name: Key, which: str | Tensor, discount: float | None = None) -> Any:
        """`[count, ...]`: the field, as it was added, at any held step of each row's episode.

        Steps beyond one that has left are out of reach. The reader must set `reads_episode = True`.
        The cost does not grow with the episode; in torch it is a pass over the table.

        Args:
            which: `"future"` for the row's own step or a later one, uniformly; `"geometric"` for
                the one `k >= 0` steps later, with a chance in proportion to `discount ** k`;
                `"final"` for the last; `"episode"` for any. Or integers `[count]`, which are each
                row's offset; past an edge, the edge's step is read.
        """
        return self._read(self._picked(which, discount), name, None)

    @property
    def remaining(self) -> Tensor:
        """int64 `[count]`: how many steps after each row's own `pick` can reach."""
        last = self._picked("final", None)
        return self._positions(last) - self._positions(self._places[self._centre])

    def replaced(self, values: dict[Key, Any], share: float) -> dict[Key, Tensor]:
        """For `relabel` to return: `window[name]` of these fields, with their new `values` in a
        random `share` of the rows.

        Each is nested as its field is, and is `[count, ...]` for all of a row's steps, or else
        `[count * steps, ...]`. Raises `ValueError` if one has other parts or another shape.
        """
        fields, new = self._steps.fields, {}
        for name, value in values.items():
            if isinstance(value, Tensor) and name in fields:
                dtype = fields[name].dtype
                new[name] = value if value.dtype is dtype else value.to(dtype)
                continue
            parts = (
                {name: value}
                if isinstance(value, Tensor)
                else flatten(value, lambda *_: False, path(name))
            )
            if parts.keys() != set(keys := self._steps.keys_of(name)):
                wanted, got = (", ".join(map(label, each)) for each in (keys, parts))
                raise ValueError(f"new values must have the parts {wanted}, and have {got}")
            new |= parts
        steps = slice(self._centre - self.before, self._centre + self.after + 1)
        old = self._read_keys(self._by_row(), tuple(new), steps)
        return self._kernels.replace_rows(old, new, self.random(), share)

    def rows(self, mask: Tensor | None = None) -> dict[str, Any]:
        """Every field `[count, before + 1 + after, ...]`, each step read by the other readers.

        Zeros where the bool `mask` of that shape is false. For a reader that has `slice_ends`.
        """
        if self._read_rows is None:
            raise ValueError("only a reader that has slice_ends can read rows")
        rows = self._read_rows(self)
        return named(rows if mask is None else self._steps.masked(rows, mask))

    def _picked(self, which: str | Tensor, discount: float | None) -> Tensor:
        state, links, offsets = self._state, self._steps.links, None
        if isinstance(which, Tensor):
            offsets, which = self._offsets(which), "final"
        elif type(which) is not str or which not in _PICKS:
            one_of("which", which, *_PICKS)
        if (which == "geometric") != (discount is not None):
            raise ValueError('"geometric" needs a discount, and no other way to pick takes one')
        discount = 1.0 if discount is None else real_number("discount", discount, 0, 1)
        if state is None:
            return self._places[self._centre]
        if links is None or links.reach.crosses:
            raise ValueError(
                'reading from a whole episode needs join="read", and no slices that cross '
                "episodes; a reader asks for that with reads_episode = True"
            )
        order, how = episode_order(state, links, False), (_PICKS[which], discount, offsets)
        return state.kernels.pick_steps(
            state.ledger, links, order, self._places, self._centre, *how
        )

    def _offsets(self, offsets: Tensor) -> Tensor:
        offsets = as_integers("offsets", offsets, self._device)
        if offsets.shape != (self._count,):
            shape = list(offsets.shape)
            raise ValueError(f"offsets must have shape [{self._count}], one a row; got {shape}")
        return offsets

    def _by_row(self) -> Tensor:
        """The places `[count, before + 1 + after]` that the current reader sees."""
        start, stop = self._centre - self.before, self._centre + self.after + 1
        return self._kernels.by_row(self._places, start, stop)

    def _positions(self, places: Tensor) -> Tensor:
        steps = self._steps
        positions = steps.positions if steps.links is None else steps.links.positions
        if positions is None:
            raise ValueError('positions are known only where steps are joined: pass join="read"')
        return take(positions, places)

    def _steps_ahead(self, steps: Any) -> int:
        self._require(0, whole_number("steps", steps) - 1)
        return int(steps)

    def _require(self, before: Any, after: Any) -> None:
        if before > self.before or after > self.after:
            raise ValueError(
                f"a reader with before={self.before} and after={self.after} cannot read "
                f"{before if before > self.before else after} steps away"
            )

    def _read_keys(
        self, places: Tensor, keys: tuple[Key, ...], steps: Any, rows: Any = _ALL, step: Any = None
    ) -> dict[Key, Any]:
        """At `places`, or one `step` of them. `steps` are those of the window that they stand for,
        if any, in `rows`."""
        at = () if step is None else (step,) * (len(keys) + 1)
        values = self._steps.read(self._kernels, places, keys, at)[0]
        values = self._steps.padded(values) if self._steps.ragged else values
        if (changed := self._changed) and steps is not None:
            values |= {key: changed[key][rows, steps].clone() for key in values if key in changed}
        return values

    def _read(self, places: Tensor, name: Any, *where: Any) -> Any:
        values = self._read_keys(places, self._steps.keys_of(name), *where)
        if name in values:
            return values[name]
        return _under(name, values)

    def _source(self, *keys: Key | None) -> tuple[ModuleType, Any, Tensor]:
        """The kernels, a storage and its places for `keys`: copies, if one was relabelled."""
        if not self._changed or not any(key in self._changed for key in keys):
            return self._kernels, self._steps.storage, self._places
        places, others = self._places, tuple(k for k in keys if k and k not in self._changed)
        by_row = self._kernels.by_row(places, 0, places.shape[0])
        values = self._steps.read(self._kernels, by_row, others)[0] | self._changed
        moves = pad(places[1:] != places[:-1], (0, 0, 1, 0))
        own = torch.arange(places.shape[1], device=places.device) * places.shape[0] + self._centre
        numbers = moves.cumsum(0)
        storage = {key: values[key].flatten(0, 1) for key in keys if key}
        return torch_kernels, storage, numbers - numbers[self._centre] + own

    def _stacks(self, name: Key, next_name: Key | None, steps: int, end: int) -> tuple[Any, Any]:
        if type(steps) is not int or not 0 < steps <= self.before + 1:
            steps = whole_number("steps", steps)
            self._require(steps - 1, 0)
        source, centre, own, later = self._steps, self._centre, {}, {}
        for key, stored, links, next_key in source.stacked(name, next_name):
            kernels, storage, places = self._source(key, next_key)
            if storage is not source.storage:
                stored, links = key, None
            own[key], later[key] = kernels.stacks(
                storage, stored, links, places, centre, centre + end, steps, next_key
            )
        return (own[name], later[name]) if name in own else (_under(name, own), _under(name, later))


def _under(name: Key, values: dict[Key, Any]) -> Any:
    return functools.reduce(operator.getitem, path(name), nest(values))


def named(values: dict[Key, Any]) -> dict[str, Any]:
    """`values` by name, with nested fields under theirs."""
    return values if is_flat(values) else nest(values)  # type: ignore[return-value]
