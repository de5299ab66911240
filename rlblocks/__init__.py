"""Replay buffers for reinforcement learning, composed from small blocks."""

from rlblocks import old_pickles, presets  # noqa: F401
from rlblocks.batch import Batch
from rlblocks.blocks.counting import CountSampler, MergingReservoir
from rlblocks.blocks.coverage import ActionCoveragePriority, CoveragePriority
from rlblocks.blocks.evictions import FIFO, DropLowest, Reservoir, TaskBalanced
from rlblocks.blocks.hindsight import Hindsight
from rlblocks.blocks.merging import HashPriority, MergeAlike, MergedPriority
from rlblocks.blocks.mixed import MixedSampler
from rlblocks.blocks.priorities import AgePriority, RandomPriority, RewardPriority, SurprisePriority
from rlblocks.blocks.protocols import EvictionPolicy, PriorityAssigner, Reader, Sampler
from rlblocks.blocks.readers import DiscountedReturn, FrameStack, NStep
from rlblocks.blocks.samplers import (
    DualSampler,
    PrioritizedSampler,
    SamplerWithoutReplacement,
    TaskSampler,
    UniformSampler,
)
from rlblocks.blocks.slices import PrioritizedSliceSampler, Slice, SliceSampler
from rlblocks.buffer import Buffer
from rlblocks.checkpoint.file import CheckpointError
from rlblocks.learning import (
    EWC,
    DoubleQLoss,
    LinearSchedule,
    LossResult,
    QLoss,
    agem_project,
    blend_errors,
    epsilon_greedy,
    generalized_advantages,
    hard_update,
    lambda_returns,
    policy_distillation,
    soft_update,
    td_targets,
    value_distillation,
)
from rlblocks.mix import Mix
from rlblocks.prefetch import prefetch
from rlblocks.state.rows import Rows
from rlblocks.state.time_fields import TimeFields
from rlblocks.storage.ragged import Ragged
from rlblocks.table import Table
from rlblocks.time.window import Window
from rlblocks.view import TableView

__version__ = "0.2.0"

__all__ = [
    "EWC",
    "FIFO",
    "ActionCoveragePriority",
    "AgePriority",
    "Batch",
    "Buffer",
    "CheckpointError",
    "CountSampler",
    "CoveragePriority",
    "DiscountedReturn",
    "DoubleQLoss",
    "DropLowest",
    "DualSampler",
    "EvictionPolicy",
    "FrameStack",
    "HashPriority",
    "Hindsight",
    "LinearSchedule",
    "LossResult",
    "MergeAlike",
    "MergedPriority",
    "MergingReservoir",
    "Mix",
    "MixedSampler",
    "NStep",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "PriorityAssigner",
    "QLoss",
    "Ragged",
    "RandomPriority",
    "Reader",
    "Reservoir",
    "RewardPriority",
    "Rows",
    "Sampler",
    "SamplerWithoutReplacement",
    "Slice",
    "SliceSampler",
    "SurprisePriority",
    "Table",
    "TableView",
    "TaskBalanced",
    "TaskSampler",
    "TimeFields",
    "UniformSampler",
    "Window",
    "agem_project",
    "blend_errors",
    "epsilon_greedy",
    "generalized_advantages",
    "hard_update",
    "lambda_returns",
    "policy_distillation",
    "prefetch",
    "presets",
    "soft_update",
    "td_targets",
    "value_distillation",
]
