"""Ready-made buffers. Each is a few lines of blocks, so reading one shows how to write your own.

Every preset takes `Buffer`'s keyword arguments, `device` and `seed` among them. They also take:

- `gamma`, which adds `batch.discount`;
- `n_step`, for n-step returns, which needs `gamma`;
- `frame_stack`, which takes single frames and returns stacks of that many.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from rlblocks.blocks.counting import CountSampler, MergingReservoir
from rlblocks.blocks.coverage import ActionCoveragePriority, CoveragePriority
from rlblocks.blocks.evictions import FIFO, DropLowest, Reservoir, TaskBalanced
from rlblocks.blocks.hindsight import Hindsight
from rlblocks.blocks.merging import HashPriority, MergedPriority
from rlblocks.blocks.priorities import AgePriority, RandomPriority, RewardPriority, SurprisePriority
from rlblocks.blocks.protocols import PriorityAssigner
from rlblocks.blocks.readers import DiscountedReturn, FrameStack, NStep
from rlblocks.blocks.samplers import DualSampler, PrioritizedSampler, TaskSampler, UniformSampler
from rlblocks.blocks.slices import PrioritizedSliceSampler, SliceSampler
from rlblocks.buffer import Buffer
from rlblocks.checks import not_among, one_of, real_number, whole_number
from rlblocks.state.time_fields import TimeFields

__all__ = [
    "coverage",
    "dual_memory",
    "fifo",
    "hindsight",
    "lifelong",
    "prioritized",
    "prioritized_slices",
    "reservoir",
    "reservoir_slices",
    "reward",
    "slices",
    "surprise",
    "task_balanced",
]

_OPTIONS = ["gamma", "n_step", "frame_stack", *inspect.signature(Buffer).parameters]


def fifo(capacity: int, **options: Any) -> Buffer:
    """Keeps the newest rows, and replays them uniformly."""
    return _buffer(capacity, options, eviction=FIFO())


def prioritized(
    capacity: int,
    alpha: float = 0.6,
    beta: float = 0.4,
    eps: float = 1e-6,
    *,
    normalize: str = "batch",
    stratified: bool = True,
    replace: bool = True,
    **options: Any,
) -> Buffer:
    """Keeps the newest rows, and replays them by the column `"surprise"` (Schaul et al., 2016).

    The settings are those of `PrioritizedSampler`.
    """
    return _buffer(
        capacity,
        options,
        priorities={"surprise": SurprisePriority()},
        eviction=FIFO(),
        sampler=PrioritizedSampler(
            "surprise", alpha, beta, eps, normalize, stratified, replace=replace
        ),
    )


def hindsight(
    capacity: int,
    compute_reward: Callable[..., Any],
    strategy: str = "future",
    share: float = 0.8,
    *,
    compute_terminated: Callable[..., Any] | None = None,
    achieved_goal: str = "achieved_goal",
    desired_goal: str = "desired_goal",
    discount: float | None = None,
    **options: Any,
) -> Buffer:
    """Keeps the newest steps, and replays `share` of them with achieved goals. See `Hindsight`."""
    reader = Hindsight(
        compute_reward, strategy, share, compute_terminated, achieved_goal, desired_goal, discount
    )
    options["readers"] = [reader, *options.get("readers", ())]
    return _buffer(capacity, options, eviction=FIFO())


def reservoir(capacity: int, **options: Any) -> Buffer:
    """Keeps a uniform sample of all history, and replays it uniformly."""
    return _buffer(capacity, options, eviction=Reservoir())


def surprise(capacity: int, **options: Any) -> Buffer:
    """Keeps the rows that are highest in the column `"surprise"`, and replays them uniformly."""
    priorities = {"surprise": SurprisePriority()}
    return _buffer(capacity, options, priorities=priorities, eviction=DropLowest("surprise"))


def reward(capacity: int, **options: Any) -> Buffer:
    """Keeps the rows with the largest absolute reward, and replays them uniformly."""
    priorities = {"abs_reward": RewardPriority(_names(options).reward)}
    return _buffer(capacity, options, priorities=priorities, eviction=DropLowest("abs_reward"))


def coverage(
    capacity: int, field: str | Sequence[str] | None = None, *, refresh: int = 0, **options: Any
) -> Buffer:
    """Keeps the rows with the fewest neighbours in `field`, and replays them uniformly.

    `field` may list several. By default it is the observation with the action, if rows have one.
    After each write, `refresh` held rows have their neighbours counted again.
    """
    obs = _names(options).obs
    assigner = ActionCoveragePriority(obs) if field is None else CoveragePriority(field)
    return _buffer(
        capacity,
        options,
        priorities={"coverage": assigner},
        eviction=DropLowest("coverage"),
        refresh={"coverage": refresh} if refresh else None,
    )


def dual_memory(
    capacity: int,
    short_term: int | None = None,
    keep: str | PriorityAssigner = "reservoir",
    *,
    short_term_share: float = 0.5,
    refresh: int = 0,
    **options: Any,
) -> Buffer:
    """Keeps the newest `short_term` rows, and of those that leave them what `keep` ranks highest.

    After Isele and Cosgun, 2018. `short_term` is a tenth of the capacity by default, and makes up
    `short_term_share` of a batch. `keep` is `"reservoir"`, `"surprise"`, `"reward"`, `"coverage"`,
    `"return"` (the absolute discounted return; needs `gamma`), or an assigner, whose column is
    `"rank"`. After each write, `refresh` held rows are ranked again.
    """
    if short_term is None:
        short_term = max(1, whole_number("capacity", capacity) // 10)
    short_term = whole_number("short_term", short_term)
    column, assigner = _rank(keep, options)
    return _buffer(
        capacity,
        options,
        priorities={column: assigner},
        eviction=DropLowest(column, keep_newest=short_term),
        sampler=DualSampler(short_term, short_term_share),
        refresh={column: refresh} if refresh else None,
    )


def lifelong(
    capacity: int,
    short_term: int | None = None,
    *,
    short_term_share: float = 0.3,
    key: Any = None,
    ignore: Sequence[str] = (),
    alpha: float = 0.5,
    **options: Any,
) -> Buffer:
    """Keeps one copy of each transition: the newest, and a random sample of all earlier ones.

    Rows that are equal in every field share a slot, which has the column `"count"`. The more often
    a transition was seen, the likelier it stays. `short_term_share` of a batch comes from the last
    `short_term` steps, by default three tenths of the capacity, and the rest from all rows by
    `count ** alpha`. The loss must use `batch.weights`, which restore how often each occurred.

    `ignore` lists fields that do not tell rows apart, such as a task's label or stored Q-values; a
    merged row has the newest one's. Or `key` says what does: see `HashPriority`.
    """
    if short_term is None:
        short_term = max(1, whole_number("capacity", capacity) * 3 // 10)
    short_term = whole_number("short_term", short_term)
    share = real_number("short_term_share", short_term_share, 0, 1)
    memory = MergingReservoir(short_term)
    return _buffer(
        capacity,
        options,
        priorities={
            "hash": HashPriority(key, ignore),  # type: ignore[arg-type]
            "count": MergedPriority("hash"),
            "merged_steps": memory.merged_steps,
            "recent_steps": memory.recent_steps,
            "random_key": memory.random_key,
        },
        eviction=memory,
        sampler=CountSampler("count", alpha, short_term, share, memory=memory),
    )


def task_balanced(
    capacity: int,
    field: str = "task",
    *,
    keep: str | PriorityAssigner = "reservoir",
    by: str = "row",
    max_tasks: int = 64,
    **options: Any,
) -> Buffer:
    """Keeps an equal share for each task; a small task's spare room goes to the others.

    `keep` picks the rows within a task: as for `dual_memory`, or `"fifo"`. `by="row"` replays all
    rows uniformly, and `by="task"` every task equally.
    """
    column, assigner = _rank(keep, options)
    by_task = one_of("by", by, "row", "task") == "task"
    return _buffer(
        capacity,
        options,
        priorities={column: assigner},
        eviction=TaskBalanced(column, field, max_tasks),
        sampler=TaskSampler(field, max_tasks) if by_task else UniformSampler(),
    )


def slices(
    capacity: int,
    length: int,
    by: str = "start",
    *,
    burn_in: int = 0,
    stride: int = 1,
    ends: str | None = None,
    **options: Any,
) -> Buffer:
    """Keeps the newest steps, and replays slices of `length` of them. See `SliceSampler`."""
    sampler = SliceSampler(length, by, burn_in=burn_in, stride=stride, ends=ends)
    return _buffer(capacity, options, eviction=FIFO(), sampler=sampler)


def prioritized_slices(
    capacity: int,
    length: int,
    alpha: float = 0.6,
    beta: float = 0.4,
    eps: float = 1e-6,
    *,
    burn_in: int = 0,
    stride: int = 1,
    ends: str | None = None,
    normalize: str = "batch",
    stratified: bool = True,
    **options: Any,
) -> Buffer:
    """Keeps the newest steps, and replays slices by their first step's `"surprise"`."""
    slicing: dict[str, Any] = {"burn_in": burn_in, "stride": stride, "ends": ends}
    sampler = PrioritizedSliceSampler(
        "surprise", length, alpha, beta, eps, normalize=normalize, stratified=stratified, **slicing
    )
    priorities = {"surprise": SurprisePriority()}
    return _buffer(capacity, options, priorities=priorities, eviction=FIFO(), sampler=sampler)


def reservoir_slices(
    capacity: int,
    length: int,
    segment: int | None = None,
    *,
    burn_in: int = 0,
    stride: int = 1,
    ends: str | None = None,
    **options: Any,
) -> Buffer:
    """Keeps a uniform sample of all history in segments, and replays slices within a segment.

    A segment has `segment` steps, by default twice a slice's. Segments overlap by a slice less one
    step, so longer ones repeat fewer steps, and shorter ones sample history more finely.
    """
    sampler = SliceSampler(length, burn_in=burn_in, stride=stride, ends=ends)
    options["readers"] = readers = _readers(options)
    if segment is None:
        around = [
            max((getattr(r, side) for r in readers), default=0) for side in ("before", "after")
        ]
        segment = min(2 * (burn_in + length + sum(around)), whole_number("capacity", capacity))
    return _buffer(capacity, options, eviction=Reservoir(segment), sampler=sampler)


def _names(options: dict[str, Any]) -> TimeFields:
    return options.get("time_fields") or TimeFields()


def _rank(keep: str | PriorityAssigner, options: dict[str, Any]) -> tuple[str, PriorityAssigner]:
    """The column that a rule keeps, and its assigner. Adds any reader it needs to `options`."""
    if callable(keep):
        return "rank", keep
    ranks: dict[str, tuple[str, PriorityAssigner]] = {
        "reservoir": ("random_key", RandomPriority()),
        "surprise": ("surprise", SurprisePriority()),
        "reward": ("abs_reward", RewardPriority(_names(options).reward)),
        "coverage": ("coverage", ActionCoveragePriority(_names(options).obs)),
        "return": ("abs_return", RewardPriority("return")),
        "fifo": ("arrival", AgePriority()),
    }
    if one_of("keep", keep, *ranks) == "return":
        if options.get("gamma") is None:
            raise ValueError('keep="return" needs gamma=, to discount the rewards')
        options["readers"] = [*options.get("readers", ()), DiscountedReturn(options["gamma"])]
    return ranks[keep]


def _readers(options: dict[str, Any]) -> list[Any]:
    """Takes `readers`, `gamma`, `n_step` and `frame_stack` out of `options`, as readers."""
    n_step = options.pop("n_step", None)
    gamma, frames = options.pop("gamma", None), options.pop("frame_stack", None)
    n_step, readers = (
        whole_number("n_step", 1 if n_step is None else n_step),
        [*options.pop("readers", ())],
    )
    if gamma is not None:
        readers.append(NStep(n_step, gamma))
    elif n_step > 1:
        raise ValueError(f"n_step={n_step} needs gamma=, to discount the rewards")
    if frames is not None:
        readers.append(FrameStack(whole_number("frame_stack", frames)))
    return readers


def _buffer(capacity: int, options: dict[str, Any], **blocks: Any) -> Buffer:
    readers = _readers(options)
    if taken := sorted(blocks.keys() & options.keys()):
        raise TypeError(f"this preset sets {taken[0]} itself; to choose it, compose a Buffer")
    if unknown := [name for name in options if name not in _OPTIONS]:
        reason = not_among("option", unknown[0], _OPTIONS)
        raise TypeError(f"besides this preset's own arguments, {reason}")
    return Buffer(capacity, readers=readers, **blocks, **options)
