"""The compositions that are frozen. Stored pickles name this module and its blocks: keep them."""

import torch

import rlblocks as rl
from rlblocks import Buffer, presets

CAPACITY = 24


def calm(rows, table):
    return -rows["reward"].abs()


def replace_at_random(rows, table):
    return (rows.random() * table.capacity).long()


def best_of_two(batch_size, table):
    """Often the calmer of two rows, yet even the worst is drawn often enough to be seen."""
    first, second = table.random_slots(batch_size), table.random_slots(batch_size)
    better = table["calm"][first] > table["calm"][second]
    return torch.where(better | (table.random(batch_size) < 0.5), first, second), None


def any_held(batch_size, table):
    slots = table.held.nonzero()[:, 0]
    return slots[(table.random(batch_size) * len(slots)).long()], None


class EveryFifth:
    """An eviction policy with a state."""

    position = 0

    def __call__(self, rows, table):
        slots = (self.position + 5 * torch.arange(rows.count)) % table.capacity
        self.position += 5 * rows.count
        return slots

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def composed(blocks):
    """Like a preset, from a function that gives new blocks."""

    def build(capacity, gamma=None, n_step=1, frame_stack=None, readers=(), **options):
        readers = [*readers, *([rl.NStep(n_step, gamma)] if gamma else [])]
        readers += [rl.FrameStack(frame_stack)] if frame_stack else []
        return Buffer(capacity, readers=readers, **blocks(), **options)

    return build


class KeepsItsView:
    """A sampler that draws from the table view which it got at first."""

    def setup(self, table):
        self.table = table

    def __call__(self, batch_size, table):
        return self.table.random_slots(batch_size), None


class Labelled(Buffer):
    """A subclass with an attribute and an argument of its own."""

    def __init__(self, capacity, **options):
        super().__init__(capacity, readers=[rl.NStep(2, 0.5)], **options)
        self.label = {"run": 7}


def reached(achieved, desired):
    return (achieved == desired).float()


def preset(name, **settings):
    """Looked up late, as the first release lacks some."""
    return lambda capacity, **options: getattr(presets, name)(capacity, **settings, **options)


def sliced(name, **settings):
    return lambda capacity, **options: getattr(presets, name)(
        capacity, readers=[rl.Slice(3, **settings)], **options
    )


def mixed():
    samplers = [rl.UniformSampler(), rl.PrioritizedSampler("surprise"), KeepsItsView()]
    sampler = rl.MixedSampler(samplers, [1, 2, 1])
    return {"priorities": {"surprise": rl.SurprisePriority()}, "sampler": sampler}


# A case is named by its blocks and its options, as in "fifo-n_step".
BLOCKS = {
    name: preset(name)
    for name in "fifo prioritized reservoir surprise reward coverage task_balanced lifelong".split()  # noqa: SIM905
} | {
    "dual_memory": preset("dual_memory", short_term=5),
    "dual_default": preset("dual_memory"),
    "dual_coverage": preset("dual_memory", keep="coverage"),
    "dual_return": preset("dual_memory", keep="return", gamma=0.25),
    "by_task": preset("task_balanced", keep="fifo", by="task"),
    "lifelong_keyed": preset("lifelong", short_term=4, key=["obs", "action"], alpha=1.0),
    "hindsight": preset("hindsight", compute_reward=reached),
    "slices": preset("slices", length=3),
    "slices_by_episode": preset("slices", length=3, by="episode"),
    "prioritized_slices": preset("prioritized_slices", length=3),
    "reservoir_slices": preset("reservoir_slices", length=3),
    "slices_as_rows": sliced("reservoir", ends="pad"),
    "slices_by_reader": sliced("prioritized"),
    "epochs": composed(lambda: {"sampler": rl.SamplerWithoutReplacement()}),
    "mixed": composed(mixed),
    "own_sampler": composed(lambda: {"sampler": any_held}),
    "own_view": composed(lambda: {"sampler": KeepsItsView()}),
    "own_eviction": composed(lambda: {"eviction": EveryFifth()}),
    "own_blocks": composed(
        lambda: {
            "priorities": {"calm": calm},
            "eviction": replace_at_random,
            "sampler": best_of_two,
        }
    ),
    "subclass": Labelled,
}
OPTIONS = {
    "plain": {},
    "gamma": {"gamma": 0.5},
    "n_step": {"gamma": 0.5, "n_step": 3},
    "frames": {"frame_stack": 3},
    "frames_n_step": {"frame_stack": 2, "gamma": 0.5, "n_step": 2},
    "return": {"readers": [rl.DiscountedReturn(0.5, horizon=4)]},
    "on_write": {"gamma": 0.5, "n_step": 3, "join": "write"},
    "on_read": {"gamma": 0.5, "n_step": 2, "join": "read"},
    "refresh": {"refresh": 2},
    "compressed": {"compress": ["obs", "next_obs"]},
    "pad": {"ends": "pad_short"},
    "pad_burn_in": {"ends": "pad_short", "burn_in": 1},
    "stride": {"stride": 2},
    "ends_pad": {"ends": "pad"},
    "cross": {"ends": "cross"},
    "removed": {},  # see `script.before_saving`
    "numba": {},  # see `freeze.py`
}

# By how each release laid out their steps.
LAYOUTS = {
    "4ca79cc": {
        "plain rows": """fifo-plain prioritized-gamma reservoir-plain surprise-plain reward-plain
            coverage-plain dual_memory-plain task_balanced-plain epochs-plain own_blocks-plain""",
        "linked steps": """fifo-n_step fifo-return prioritized-n_step slices-plain
            slices_by_episode-pad prioritized_slices-pad_burn_in""",
        "shared frames": "fifo-frames prioritized-frames_n_step",
        "staged rows": """reservoir-n_step surprise-frames dual_memory-frames_n_step by_task-n_step
            dual_return-n_step own_sampler-frames_n_step own_eviction-n_step""",
        "segments": "reservoir_slices-plain reservoir_slices-pad_burn_in",
    },
    "f0eb60f": {
        "plain rows": """fifo-plain prioritized-numba reservoir-plain surprise-plain reward-gamma
            coverage-plain coverage-refresh dual_default-plain dual_coverage-plain lifelong-plain
            lifelong_keyed-numba task_balanced-plain epochs-plain mixed-plain own_blocks-plain
            own_view-plain prioritized-removed reservoir-removed fifo-compressed""",
        "linked steps": """fifo-n_step-numba fifo-return prioritized-n_step-removed hindsight-plain
            hindsight-n_step subclass-plain reservoir-on_read slices-plain slices-pad slices-stride
            slices-ends_pad-n_step slices_by_episode-plain slices_by_reader-plain
            prioritized_slices-plain prioritized_slices-pad_burn_in prioritized_slices-stride""",
        "crossing slices": "slices-cross prioritized_slices-cross-frames reservoir_slices-cross",
        "shared frames": "fifo-frames-compressed prioritized-frames_n_step",
        "staged rows": """fifo-on_write reservoir-n_step-numba dual_memory-frames_n_step-compressed
            by_task-n_step dual_return-n_step lifelong-n_step own_sampler-frames_n_step
            own_eviction-n_step slices_as_rows-plain""",
        "segments": "reservoir_slices-plain reservoir_slices-pad_burn_in reservoir_slices-stride",
    },
}
STORED = {release: " ".join(names.values()).split() for release, names in LAYOUTS.items()}


def build(name, capacity=CAPACITY, seed=0, **options):
    blocks, *chosen = name.split("-")
    for each in chosen:
        options |= OPTIONS[each]
    if blocks == "dual_return":
        options = {key: value for key, value in options.items() if key != "gamma"} | {"n_step": 2}
    return BLOCKS[blocks](capacity, seed=seed, **options)


def every_block(release):
    """Arguments of `Buffer` that hold each built-in block, with settings that are not defaults."""
    return first_blocks() | ({} if release == "4ca79cc" else later_blocks())


def later_blocks():
    priorities = {
        "hash": rl.HashPriority(["action", "task"]),
        "seen": rl.MergedPriority("hash"),
        "key": rl.MergedPriority("hash", rl.RandomPriority(), "max"),
    }
    samplers = [rl.UniformSampler(), rl.DualSampler(3)]
    return {
        "lifelong": {
            "priorities": priorities,
            "eviction": rl.MergeAlike("hash", "key", keep_newest=2),
            "sampler": rl.CountSampler("seen", 0.7, 2, 0.25),
        },
        "mixed": {"sampler": rl.MixedSampler(samplers, [1, 3])},
        "hindsight": {"readers": [rl.Hindsight(reached, "final", 0.5)]},
        "sums": {"readers": [rl.NStep(2, 0.5, sums=["action"], from_last=["task"])]},
        "slice_reader": {"readers": [rl.Slice(2, burn_in=1, ends="cross")]},
        "stride": {"sampler": rl.SliceSampler(2, stride=2, ends="pad")},
    }


def first_blocks():
    return {
        "prioritized": {
            "priorities": {"surprise": rl.SurprisePriority(rl.AgePriority(half_life=50))},
            "eviction": rl.FIFO(),
            "sampler": rl.PrioritizedSampler("surprise", 0.5, 0.7, 0.1, "buffer", False),
            "readers": [rl.NStep(2, 0.5), rl.FrameStack(2)],
            "time_fields": rl.TimeFields(),
        },
        "dual": {
            "priorities": {"worth": rl.RewardPriority("gain"), "key": rl.RandomPriority()},
            "eviction": rl.DropLowest("worth", keep_newest=4),
            "sampler": rl.DualSampler(4, 0.25),
            "readers": [rl.DiscountedReturn(0.5, 3, "gain")],
        },
        "tasks": {
            "priorities": {"rare": rl.CoveragePriority("next_obs", max_compared=64)},
            "eviction": rl.TaskBalanced("rare", "task", 5),
            "sampler": rl.TaskSampler("task", 5),
        },
        "segments": {
            "eviction": rl.Reservoir(segment=4),
            "sampler": rl.SliceSampler(2, ends="pad_short", burn_in=1),
        },
        "episodes": {"sampler": rl.SliceSampler(2, by="episode")},
        "prioritized_slices": {
            "priorities": {"surprise": rl.SurprisePriority()},
            "sampler": rl.PrioritizedSliceSampler(
                "surprise", 2, 0.5, 0.7, ends="pad_short", burn_in=1
            ),
        },
        "epochs": {"eviction": rl.Reservoir(), "sampler": rl.SamplerWithoutReplacement()},
        "uniform": {"sampler": rl.UniformSampler()},
    }
