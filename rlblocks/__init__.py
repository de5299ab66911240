"""Replay buffers for reinforcement learning, composed from small blocks."""

from rlblocks import presets
from rlblocks.bare_table import Table
from rlblocks.batch import Batch
from rlblocks.blocks.coverage import CoveragePriority
from rlblocks.blocks.evictions import FIFO, DropLowest, Reservoir, TaskBalanced
from rlblocks.blocks.priorities import AgePriority, RandomPriority, RewardPriority, SurprisePriority
from rlblocks.blocks.protocols import EvictionPolicy, PriorityAssigner, Sampler
from rlblocks.blocks.readers import DiscountedReturn, FrameStack, NStep
from rlblocks.blocks.samplers import (
    DualSampler,
    PrioritizedSampler,
    SamplerWithoutReplacement,
    TaskSampler,
    UniformSampler,
)
from rlblocks.blocks.slices import PrioritizedSliceSampler, SliceSampler
from rlblocks.buffer import Buffer
from rlblocks.checkpoint.file import CheckpointError
from rlblocks.learning import (
    DoubleQLoss,
    LinearSchedule,
    LossResult,
    QLoss,
    blend_errors,
    epsilon_greedy,
    generalized_advantages,
    hard_update,
    lambda_returns,
    soft_update,
)
from rlblocks.mix import Mix
from rlblocks.prefetch import prefetch
from rlblocks.table.rows import Rows
from rlblocks.table.view import TableView
from rlblocks.time.fields import TimeFields

__all__ = [
    "FIFO",
    "AgePriority",
    "Batch",
    "Buffer",
    "CheckpointError",
    "CoveragePriority",
    "DiscountedReturn",
    "DoubleQLoss",
    "DropLowest",
    "DualSampler",
    "EvictionPolicy",
    "FrameStack",
    "LinearSchedule",
    "LossResult",
    "Mix",
    "NStep",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "PriorityAssigner",
    "QLoss",
    "RandomPriority",
    "Reservoir",
    "RewardPriority",
    "Rows",
    "Sampler",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "SurprisePriority",
    "Table",
    "TableView",
    "TaskBalanced",
    "TaskSampler",
    "TimeFields",
    "UniformSampler",
    "blend_errors",
    "epsilon_greedy",
    "generalized_advantages",
    "hard_update",
    "lambda_returns",
    "prefetch",
    "presets",
    "soft_update",
]
