"""The compositions that are frozen. Stored pickles name this module and its blocks: keep them."""

from functools import partial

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


OF_ROWS = {
    "fifo": presets.fifo,
    "prioritized": presets.prioritized,
    "reservoir": presets.reservoir,
    "surprise": presets.surprise,
    "reward": presets.reward,
    "coverage": presets.coverage,
    "dual_memory": partial(presets.dual_memory, short_term=5),
    "dual_surprise": partial(presets.dual_memory, short_term=5, keep="surprise"),
    "task_balanced": presets.task_balanced,
    "by_task": partial(presets.task_balanced, keep="fifo", by="task"),
    "epochs": composed(lambda: {"sampler": rl.SamplerWithoutReplacement()}),
    "dual_fifo": composed(lambda: {"sampler": rl.DualSampler(5)}),
    "own_sampler": composed(lambda: {"sampler": any_held}),
    "own_eviction": composed(lambda: {"eviction": EveryFifth()}),
    "own_blocks": composed(
        lambda: {
            "priorities": {"calm": calm},
            "eviction": replace_at_random,
            "sampler": best_of_two,
        }
    ),
}
READERS = {
    "plain": {},
    "gamma": {"gamma": 0.5},
    "n_step": {"gamma": 0.5, "n_step": 3},
    "frames": {"frame_stack": 3},
    "frames_n_step": {"frame_stack": 2, "gamma": 0.5, "n_step": 2},
    "return": {"readers": [rl.DiscountedReturn(0.5, horizon=4)]},
}
OF_SLICES = {
    "slices": partial(presets.slices, length=3),
    "slices_by_episode": partial(presets.slices, length=3, by="episode"),
    "prioritized_slices": partial(presets.prioritized_slices, length=3),
    "reservoir_slices": partial(presets.reservoir_slices, length=3),
}
SLICINGS = {
    "plain": {},
    "gamma": {"gamma": 0.5},
    "pad": {"pad": True},
    "burn_in": {"burn_in": 1},
    "pad_burn_in": {"pad": True, "burn_in": 1},
}
BUFFERS = {
    f"{name}-{reading}": partial(build, **options)
    for builds, readings in [(OF_ROWS, READERS), (OF_SLICES, SLICINGS)]
    for name, build in builds.items()
    for reading, options in readings.items()
} | {
    "dual_return-n_step": partial(presets.dual_memory, keep="return", gamma=0.25, n_step=2),
    "coverage-refresh": partial(presets.coverage, refresh=2),
}

# Those with stored files, by how the release laid out their steps.
LAYOUTS = {
    "plain rows": """fifo-plain prioritized-gamma reservoir-plain surprise-plain reward-plain
        coverage-plain dual_memory-plain task_balanced-plain epochs-plain own_blocks-plain""",
    "linked steps": """fifo-n_step fifo-return prioritized-n_step slices-plain
        slices_by_episode-pad prioritized_slices-pad_burn_in""",
    "shared frames": "fifo-frames prioritized-frames_n_step",
    "staged rows": """reservoir-n_step surprise-frames dual_memory-frames_n_step by_task-n_step
        dual_return-n_step own_sampler-frames_n_step own_eviction-n_step""",
    "segments": "reservoir_slices-plain reservoir_slices-pad_burn_in",
}
STORED = " ".join(LAYOUTS.values()).split()
# The release's coverage scores missed twins. What it stored opens as it was, but new rows differ.
RESCORED = [*(name for name in BUFFERS if name.startswith("coverage")), "tasks"]


def build(name, capacity=CAPACITY, seed=0, **options):
    return BUFFERS[name](capacity, seed=seed, **options)


def every_block():
    """Arguments of `Buffer` that hold each built-in block, with settings that are not defaults."""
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
            "sampler": rl.SliceSampler(2, pad=True, burn_in=1),
        },
        "episodes": {"sampler": rl.SliceSampler(2, by="episode")},
        "prioritized_slices": {
            "priorities": {"surprise": rl.SurprisePriority()},
            "sampler": rl.PrioritizedSliceSampler("surprise", 2, 0.5, 0.7, pad=True, burn_in=1),
        },
        "epochs": {"eviction": rl.Reservoir(), "sampler": rl.SamplerWithoutReplacement()},
        "uniform": {"sampler": rl.UniformSampler()},
    }
