"""The steps around some rows, which is all that a reader sees."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.checks import one_of, real_number, whole_number
from rlblocks.kernels import torch_kernels
from rlblocks.kernels.structures import ANY, FINAL, FUTURE
from rlblocks.storage.indexing import pick, take
from rlblocks.storage.nesting import Key, is_flat, nest
from rlblocks.table.steps import Steps
from rlblocks.table.store import Store
from rlblocks.time.fields import TimeFields

_PICKS = {"future": FUTURE, "final": FINAL, "episode": ANY}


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

    # Defaults live on the class, as most windows keep them and each assignment costs time.
    before = after = _end = _lead = 0
    _covered: tuple[str, ...] = ()
    _prefix: str | None = None
    _stacked = _is_flat = False  # the second: whether the rows are known to have no nested field
    _crosses = False  # whether its places run on past the ends of episodes
    _as_arrays = False  # whether the fields that no reader made may come as numpy arrays
    _made: Iterable[Key] = ()  # the fields that readers returned or relabelled
    _changed: dict[Key, Tensor] | None = None  # relabelled fields `[count, steps, ...]`
    _slice_ids: Tensor | None = None  # once they are read with the steps
    _read_rows: "Callable[[Window], dict[Key, Any]] | None" = None

    def __init__(
        self,
        store: Store | None,
        kernels: ModuleType,
        steps: Steps,
        time: TimeFields,
        places: Tensor,
        centre: int,
    ) -> None:
        """`places` `[steps, count]` are slots of `steps`, and row `centre` has the rows' own.

        Without a `store`, this is a trial on made-up steps.
        """
        self._store, self._kernels, self._steps, self.names = store, kernels, steps, time
        self._places, self._centre = places, centre
        self._count, self._device = places.shape[1], places.device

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
        if self._store is None:
            return torch.full_like(self._by_row(), -1)
        if self._steps.ids is None:
            raise ValueError('only steps that are joined on read have ids: pass join="read"')
        return take(self._steps.ids, self._by_row()).masked_fill_(~self.real, -1)

    def at(self, name: Key, offset: int = 0) -> Any:
        """`[count, ...]`: the field at one step, which is `window[name][:, before + offset]`."""
        self._require(-offset, offset)
        return self._read(self._places[self._centre + offset], name, self._centre + offset)

    def discounted_sum(self, name: str, gamma: float, steps: int) -> Any:
        """`[count, ...]`: the sum of `gamma ** i` times the field, over up to `steps` real steps.

        It starts at the row's own. Where the field and `terminated` have an axis of agents, each
        agent's sum ends with its termination. The result is at least float32.
        """
        if type(steps) is not int or not 0 <= steps - 1 <= self.after or type(gamma) is not float:
            steps, gamma = self._steps_ahead(steps), real_number("gamma", gamma)
        sums = {}
        for key, stop in self._steps.summed(name, self.names.terminated):
            kernels, storage, places = self._source(key, stop)
            sums[key] = kernels.discounted_sum(
                storage, key, places, self._centre, steps, gamma, stop
            )
        return sums[name] if name in sums else nest(sums)[name]

    def discount(self, gamma: float, steps: int) -> Tensor:
        """float32 `[count]`: `gamma ** k` for the k real ones of `steps` steps; 0 if one
        terminates.

        With a flag for each agent, the result has that axis too.
        """
        if type(steps) is not int or not 0 <= steps - 1 <= self.after or type(gamma) is not float:
            steps, gamma = self._steps_ahead(steps), real_number("gamma", gamma)
        source, flag = self._steps, self.names.terminated
        if flag not in source.fields or source.fields[flag].dtype is None:
            source.keys_of(flag)
            raise ValueError(f"field {flag!r} must be one flag a row, or one for each agent")
        kernels, storage, places = self._source(flag)
        return kernels.discount(storage, flag, places, self._centre, steps, gamma, self._crosses)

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

    def stack(self, name: str, steps: int) -> Any:
        """`[count, steps, ...]`: the field at the steps up to the row's own, oldest first."""
        return self._stacks(name, None, steps, 0)[0]

    def stacks(self, name: str, next_name: str, steps: int) -> tuple[Any, Any]:
        """The `stack`, and the one a step after the row's end, with that step's `next_name` last.

        A row ends at its own step, unless a reader made it `cover` several.
        """
        self._stacked = True
        return self._stacks(name, next_name, steps, self._end)

    def random(self) -> Tensor:
        """float64 `[count]` in [0, 1), from the table's own stream."""
        if self._store is None:
            return self._places.new_zeros(self.count, dtype=torch.float64)
        return self._store.kernels.random(self._store.ledger, self.count)

    def pick(self, name: Key, which: str) -> Any:
        """`[count, ...]`: the field at another held step of each row's episode, chosen at random.

        `which` is `"future"` for the row's own step or a later one, `"final"` for the last, or
        `"episode"` for any. Steps beyond one that has left are out of reach. The reader must set
        `reads_episode = True`. With numba this walks along the episodes; the other back ends take
        a pass over the table.
        """
        store, links, slots = self._store, self._steps.links, self._places[self._centre]
        mode = _PICKS[one_of("which", which, *_PICKS)]
        if store is not None:
            if links is None or links.reach.crosses:
                raise ValueError(
                    'reading from a whole episode needs join="read", and no slices that cross '
                    "episodes; a reader asks for that with reads_episode = True"
                )
            slots = store.kernels.pick_steps(
                store.ledger, links, links.steps, slots, mode, self.random()
            )
        return self._read(slots, name, None)

    def rows(self, mask: Tensor | None = None) -> dict[str, Any]:
        """Every field `[count, before + 1 + after, ...]`, each step read by the other readers.

        Zeros where the bool `mask` of that shape is false. For a reader that has `slice_ends`.
        """
        if self._read_rows is None:
            raise ValueError("only a reader that has slice_ends can read rows")
        rows = self._read_rows(self)
        return named(
            rows if mask is None else {key: pick(mask, each) for key, each in rows.items()}
        )

    def _by_row(self) -> Tensor:
        """The places `[count, before + 1 + after]` that the current reader sees."""
        start, stop = self._centre - self.before, self._centre + self.after + 1
        return self._kernels.by_row(self._places, start, stop)

    def _positions(self, places: Tensor) -> Tensor:
        steps = self._steps
        if steps.positions is None:
            raise ValueError('positions are known only where steps are joined: pass join="read"')
        positions = take(steps.positions, places)
        return positions - 1 if steps.frames else positions

    def _steps_ahead(self, steps: Any) -> int:
        self._require(0, whole_number("steps", steps) - 1)
        return int(steps)

    def _require(self, before: int, after: int) -> None:
        if before > self.before or after > self.after:
            raise ValueError(
                f"a reader with before={self.before} and after={self.after} cannot read "
                f"{before if before > self.before else after} steps away"
            )

    def _read(self, places: Tensor, name: Any, steps: int | slice | None) -> Any:
        """`steps` are those of the window that `places` stand for, if any."""
        values = self._steps.read(self._kernels, places, self._steps.keys_of(name))[0]
        if self._changed and steps is not None:
            values |= {k: self._changed[k][:, steps].clone() for k in values if k in self._changed}
        return values[name] if name in values else nest(values)[name]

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

    def _stacks(self, name: str, next_name: str | None, steps: int, end: int) -> tuple[Any, Any]:
        if type(steps) is not int or not 0 < steps <= self.before + 1:
            steps = whole_number("steps", steps)
            self._require(steps - 1, 0)
        source, centre, own, later = self._steps, self._centre, {}, {}
        for key, stored, previous, next_key in source.stacked(name, next_name):
            kernels, storage, places = self._source(key, next_key)
            if storage is not source.storage:
                stored, previous = key, None
            own[key], later[key] = kernels.stacks(
                storage, stored, previous, places, centre, centre + end, steps, next_key
            )
        return (own[name], later[name]) if name in own else (nest(own)[name], nest(later)[name])


def named(values: dict[Key, Any]) -> dict[str, Any]:
    """`values` by name, with nested fields under theirs."""
    return values if is_flat(values) else nest(values)  # type: ignore[return-value]
