"""A set of buffers, each a Ray actor, behind the calls of one."""

import atexit
import os
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from rlblocks import FIFO, TimeFields, routing
from rlblocks.batch import Batch
from rlblocks.checkpoint.file import CheckpointError
from rlblocks.checks import optional, real_number, require_setting, whole_number
from rlblocks.distributed import manifest
from rlblocks.distributed.cluster import Deadline, connect, ray
from rlblocks.distributed.coordinator import Coordinator, Failure
from rlblocks.distributed.drawing import Drawer
from rlblocks.distributed.shard import Shard, Status
from rlblocks.distributed.union import Plan
from rlblocks.distributed.wire import pack, unpack
from rlblocks.distributed.writer import ShardWarning, Writer
from rlblocks.storage.nesting import flatten, nest

_START_SECONDS = 120.0
# Claiming no core lets any number of shards start on a laptop, but Ray places an actor as asked
# only if it claims something.
_CLAIM = {"num_cpus": 0, "memory": 2**20}


class Shards:
    """Buffers on Ray that are written and sampled as one. Any thread may call it.

    Pass it to Ray tasks and actors: a copy reaches the same shards. They end when the original is
    closed or its process ends. A shard that dies returns from the last `save` or `load`.

    Args:
        factory: Builds the buffer of shard `0 .. count - 1`, as in
            `lambda shard: presets.prioritized(250_000, seed=shard)`.
        address: A cluster to join; see `connect`.
        min_size: The first `sample` waits until so many rows are drawable.
        samples_per_insert: Rows sampled for each row written beyond `min_size`. Whichever side is
            ahead of that waits.
        slack: How far either side may get ahead, in sampled rows, before its next call waits.
        max_in_flight: How many calls of `send` each copy may have unanswered.
        timeout: Seconds that a call may wait before it raises `TimeoutError`. Can be set later.
        seed: For sharing out and shuffling each batch.
        actor_options: Ray's options for each shard, such as `{"num_gpus": 1}`.
    """

    def __init__(
        self,
        factory: Callable[[int], Any],
        count: int,
        *,
        address: str | None = None,
        min_size: int = 1,
        samples_per_insert: float | None = None,
        slack: float = 10_000,
        max_in_flight: int = 4,
        timeout: float = 60.0,
        seed: int | None = None,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(factory):
            raise TypeError(f"factory must be a function of the shard's number, got {factory!r}")
        count, self._min_size = whole_number("count", count), whole_number("min_size", min_size)
        ratio = optional(real_number)("samples_per_insert", samples_per_insert)
        if ratio == 0:
            raise ValueError("samples_per_insert must be above 0, or None for no limit")
        limits = self._min_size, ratio, real_number("slack", slack)
        self._max_in_flight = whole_number("max_in_flight", max_in_flight)
        self.timeout = real_number("timeout", timeout)
        seed = routing.Allotter(seed).seed
        options = _CLAIM | {"scheduling_strategy": "SPREAD", "max_restarts": -1}
        options |= actor_options or {}
        if taken := options.keys() & {"max_task_retries", "max_concurrency"}:
            raise ValueError(f"actor_options cannot set {min(taken)}: writes run once, in order")
        connect(address)
        name, shard = f"rlblocks-{secrets.token_hex(8)}", ray.remote(Shard).options(**options)
        self._folder = Path(tempfile.gettempdir(), name)  # of the coordinator's records
        atexit.register(_remove_folder, self._folder, os.getpid())
        self._coordinator = _start_coordinator(name, self._folder, count, *limits)
        self._limiter = None if ratio is None else self._coordinator
        self.actors = tuple(shard.remote(factory, i, count, name) for i in range(count))
        try:
            deadline = Deadline(max(self.timeout, _START_SECONDS))
            self._traits = self._ask_all("traits", deadline)
            if self.capacity is not None and self._min_size > self.capacity:
                raise ValueError(f"min_size={min_size} is above the capacity, {self.capacity}")
        except BaseException:
            self._kill()
            raise
        ragged = routing.ragged_fields(traits.declared_fields for traits in self._traits)
        self._drawer = Drawer(self.actors, self._traits[0].has_other_sampler, seed, ragged)
        self._begin(original=True)

    def _begin(self, original: bool) -> None:
        """Sets what each copy has for itself."""
        self._original, self._closed, self._filled = original, False, False
        names = self.time_fields.terminated, self.time_fields.truncated
        flags = [name for name in names if name] if self.tracks_episodes else None
        self._writer = Writer(self.actors, self._limiter, self._max_in_flight, flags)
        self._lives: dict[int, int | None] = dict.fromkeys(range(len(self.actors)), 1)
        self._reported: set[int] = set()

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "timeout" and (name != "actors" or name in vars(self)):
            advice = "give it when you build them, or call set_sampler for a sampler's"
            require_setting(self, Shards, name, advice)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_writer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin(original=False)
        self._closed = state["_closed"]

    # Writing

    def extend(self, rows: Any, streams: Any = None, *, mask: Any = None) -> Tensor:
        """As `Buffer.extend`. Stream `s` goes to shard `s % count`.

        Without `streams` the rows are dealt out in turn. If the buffers join steps, they are then
        stream 0, and each episode goes to the shard that has had the fewest; a copy must give
        `streams`. Rows for a shard that has just died are lost, with a `ShardWarning` and ids of
        -1; later calls wait for its return.
        """
        return self._writer.write(rows, self._streams(streams), mask, True, self._deadline())

    def send(self, rows: Any, streams: Any = None, *, mask: Any = None) -> None:
        """As `extend`, without waiting. A later write or `flush` raises any error."""
        self._writer.write(rows, self._streams(streams), mask, False, self._deadline())

    def flush(self) -> None:
        """Waits for everything that this copy has sent."""
        self._writer.settle(0, self._deadline())

    def add(self, row: Mapping[str, Any], stream: int | None = None) -> None:
        """Adds one row, at the price of a round trip."""
        if not isinstance(row, Mapping):
            raise TypeError(f"a row must map names to values, got {type(row).__name__}")
        self.extend(nest({key: [v] for key, v in flatten(row, lambda *_: False).items()}), stream)

    def end_episode(self, streams: Any = None) -> None:
        """Cuts the open episode of these streams; by default of all, other collectors' too."""
        self._writer.end_episode(streams, self._deadline())

    def _streams(self, streams: Any) -> Any:
        if streams is None and self.tracks_episodes and not self._original:
            raise ValueError(
                "these buffers join consecutive steps, so each collector must pass streams= with "
                "numbers that no other uses"
            )
        return streams

    def update_items(self, ids: Any, values: Mapping[str, Any], reduce: str | None = None) -> None:
        """As `Buffer.update_items`. Ids from before a shard's death or a `load` are skipped.

        Raises `NotImplementedError` for any `reduce`.
        """
        if reduce is not None:
            raise _unsupported(f"reduce={reduce!r}", "combine the values first, and write those")
        deadline, ids = self._deadline(), routing.as_ids(ids).cpu()
        values = routing.map_leaves(lambda _, leaf: pack(leaf), "values", values)
        homes = set(routing.part_of(ids, len(self.actors)).unique().tolist()) - {-1}
        deadline.answers(
            {i: self.actors[i].update_items.remote(ids.numpy(), values) for i in homes or {0}}
        )

    def remove(self, ids: Any) -> None:
        """Raises `NotImplementedError`: rows leave a shard only by its eviction policy."""
        raise _unsupported("remove", "give the rows the lowest priority with update_items")

    def set_sampler(self, **settings: Any) -> None:
        """Sets attributes of every shard's sampler, as in `beta=0.6`. They survive a restart."""
        deadline = self._deadline()
        self._drawer.forget()
        for name, value in settings.items():
            self._ask_living("set_sampler", deadline, {name: value})
            deadline.ask_coordinator(partial(self._coordinator.set_sampler.remote, {name: value}))

    # Sampling

    def sample(
        self, batch_size: int, sampler: Any = None, readers: Any = None, batches: int | None = None
    ) -> Batch:
        """Draws a batch on the CPU from the shards that are up, as if they were one buffer.

        Waits for `min_size` and `samples_per_insert`, and raises `TimeoutError` after `timeout`.
        Raises `NotImplementedError` if given a `sampler`, `readers` or `batches`.
        """
        if sampler is not None:
            raise _unsupported("sampler=", "choose it in the factory, or tune it by set_sampler")
        if readers is not None:
            raise _unsupported("readers=", "choose them in the factory")
        if batches is not None:
            raise _unsupported("batches=", "call sample once for each batch, under prefetch")
        size = whole_number("batch_size", batch_size)
        return self._sample_counting(size, size)

    def _sample_counting(self, size: int, counted: int) -> Batch:
        """For `Mix`, which keeps only `counted` of the rows: no more count against the limit."""
        deadline = self._deadline()
        if not self._filled:
            self._await_rows(self._min_size, deadline)
            self._filled = True
        if self._limiter is not None:
            admit = self._limiter.admit_sample.remote
            if not deadline.ask_coordinator(lambda: admit(counted, deadline.left())):
                raise deadline.missed("collectors to catch up with samples_per_insert")
        return self._drawer(size, partial(self._await_rows, 1, deadline), deadline)

    def _await_rows(
        self, needed: int, deadline: Deadline, plan: Plan | None = None
    ) -> dict[int, Status]:
        while True:
            statuses = self._statuses(deadline, plan)
            drawable = sum(status.drawable for status in statuses.values())
            if drawable >= needed:
                return statuses
            if self._limiter is not None:
                self._limiter.starve.remote()
            up = f"{len(statuses)} of {len(self.actors)} shards are up"
            deadline.pause(f"{needed:,} drawable rows (min_size); there are {drawable:,}, and {up}")

    def _statuses(self, deadline: Deadline, plan: Plan | None = None) -> dict[int, Status]:
        """Of the shards that are up. Warns once of each that is down, and of each failure."""
        statuses = self._ask_living("status", deadline, plan)
        lives = {i: statuses[i].life if i in statuses else None for i in self._lives}
        changed, self._lives = {i for i in lives if lives[i] != self._lives[i]}, lives
        for index in changed - statuses.keys():
            message = f"shard {index} is down; going on without its rows"
            warnings.warn(message, ShardWarning, stacklevel=4)
        for number, failure in enumerate(self.failures() if changed & statuses.keys() else []):
            if failure.shard in statuses and number not in self._reported:
                self._reported.add(number)
                warnings.warn(str(failure), ShardWarning, stacklevel=4)
        return statuses

    def can_sample(self, batch_size: int) -> bool:
        """Whether that many rows are drawable and `min_size` is met. Ignores the rate limit."""
        needed = max(whole_number("batch_size", batch_size), 1 if self._filled else self._min_size)
        return sum(s.drawable for s in self._statuses(self._deadline()).values()) >= needed

    # What it holds

    @property
    def capacity(self) -> int | None:
        """The shards' together; `None` if a buffer of your own does not say."""
        capacities = [traits.capacity for traits in self._traits]
        return None if None in capacities else sum(capacities)

    @property
    def eviction(self) -> FIFO | None:
        """`FIFO()` if that is every shard's. Other policies have state, and stay in the shards."""
        return FIFO() if all(traits.is_fifo for traits in self._traits) else None

    @property
    def readers(self) -> tuple[Any, ...]:
        """Only the shards' `FrameStack`, which decides what a writer must give them."""
        return tuple(self._traits[0].stacks)

    @property
    def declared_fields(self) -> Mapping[str, Any]:
        """The `fields=` that the shards were built with."""
        return self._traits[0].declared_fields

    @property
    def time_fields(self) -> TimeFields:
        """What the shards call the fields of a step."""
        return self._traits[0].time_fields

    @property
    def columns(self) -> list[str]:
        """The names of the priority columns."""
        return list(self._traits[0].columns)

    @property
    def tracks_episodes(self) -> bool:
        """Whether the shards join steps, so that a break in a stream needs `end_episode`."""
        return self._traits[0].tracks_episodes

    def sizes(self) -> list[int | None]:
        """How many rows each shard holds; `None` for one that is down."""
        statuses = self._statuses(self._deadline())
        return [statuses[i].size if i in statuses else None for i in range(len(self.actors))]

    def __len__(self) -> int:
        return sum(size or 0 for size in self.sizes())

    def contents(self) -> Batch:
        """Every held row, shard after shard. Raises `ConnectionError` if one is down."""
        batches = self._ask_all("contents", self._deadline())
        held = {f"shard {i}": batch for i, batch in enumerate(batches) if len(batch)}
        return self._drawer.joined(held) if held else unpack(batches[0])

    def get(self, ids: Any) -> Batch:
        """Raises `NotImplementedError`: shards are read by `sample` and `contents`."""
        raise _unsupported("get", "keep the sampled batch, or look the ids up in contents().ids")

    def failures(self) -> list[Failure]:
        """Every death of a shard so far, once its restart has begun."""
        return self._deadline().ask_coordinator(self._coordinator.failures.remote)

    def __repr__(self) -> str:
        notes = [str(len(self.actors)), *["closed"] * self._closed]
        if self._drawer.obstacle is not None:
            notes.append(f"sampling within each shard: {self._drawer.obstacle}")
        return f"Shards({', '.join(notes)})"

    # Checkpoints

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves every shard to a folder that all nodes share, replacing a save there whole.

        Raises `ConnectionError` if a shard is down, and `OSError` if the folder cannot be written.
        """
        self.flush()
        deadline, folder = self._deadline(), Path(path).resolve()
        with manifest.new_files(folder, len(self.actors)) as files:
            answers = self._ask_all("save", deadline, [(file,) for file in files])
            manifest.write(folder, files, [reserved for _, reserved in answers])
            counts = [progress for progress, _ in answers]
            deadline.ask_coordinator(partial(self._coordinator.saved.remote, files, counts))

    def load(self, path: str | os.PathLike[str], trusted: bool = False) -> None:
        """Replaces the contents by a save of as many shards. Cuts episodes and makes ids stale.

        Raises `CheckpointError`, and changes nothing, if any shard's file does not load.
        """
        self.flush()
        deadline = self._deadline()
        files, reserved = manifest.read(Path(path).resolve())
        if len(files) != len(self.actors):
            raise CheckpointError(f"{path} holds {len(files)} shards, not {len(self.actors)}")
        try:
            self._ask_all("stage", deadline, [(file, trusted) for file in files])
        except BaseException as error:
            for actor in self.actors:
                actor.stage.remote(None)
            if isinstance(error, FileNotFoundError):
                raise CheckpointError(f"a shard cannot find its part of {path}: {error}") from error
            raise
        deadline.ask_coordinator(partial(self._coordinator.loaded.remote, files, reserved, trusted))
        self._ask_living("adopt", deadline)
        self._filled = False
        self._drawer.forget()

    # Calls and the end

    def _deadline(self) -> Deadline:
        if self._closed or not ray.is_initialized():  # a call would start another Ray
            raise ValueError("these shards are closed")
        return Deadline(real_number("timeout", self.timeout))

    def _ask_living(self, method: str, deadline: Deadline, *arguments: Any) -> dict[int, Any]:
        calls = {i: getattr(a, method).remote(*arguments) for i, a in enumerate(self.actors)}
        return deadline.answers(calls)

    def _ask_all(self, method: str, deadline: Deadline, arguments: Any = None) -> list[Any]:
        pairs = enumerate(zip(self.actors, arguments or [()] * len(self.actors), strict=True))
        answers = deadline.answers({i: getattr(a, method).remote(*own) for i, (a, own) in pairs})
        if down := set(range(len(self.actors))) - answers.keys():
            raise ConnectionError(f"shard {min(down)} is down")
        return list(answers.values())

    def close(self) -> None:
        """Flushes. On the original, also ends the shards; Ray itself goes on."""
        if not self._closed and ray.is_initialized():
            try:
                self.flush()
            finally:
                if self._original:
                    self._kill()
        self._closed = True

    def _kill(self) -> None:
        self._closed = True
        for actor in (*self.actors, self._coordinator):
            ray.kill(actor)
        _remove_folder(self._folder, os.getpid())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _start_coordinator(name: str, *arguments: Any) -> Any:
    """On this node, where it finds its records again. The shards end with this process anyway."""
    here = ray.get_runtime_context().get_node_id()
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(here, soft=False)
    options = _CLAIM | {"name": name, "scheduling_strategy": strategy, "max_concurrency": 100_000}
    return ray.remote(Coordinator).options(max_restarts=-1, **options).remote(*arguments)


def _remove_folder(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it that exits
        shutil.rmtree(folder, ignore_errors=True)


def _unsupported(what: str, instead: str) -> NotImplementedError:
    return NotImplementedError(
        f"Shards does not support {what}: {instead}. A Buffer supports it, and collectors on the "
        "same machine can fill one through buffer.writer()"
    )
