"""Small helpers for learning from a buffer's batches."""

from rlblocks.learning.distillation import policy_distillation, value_distillation
from rlblocks.learning.exploration import LinearSchedule, epsilon_greedy
from rlblocks.learning.losses import DoubleQLoss, LossResult, QLoss
from rlblocks.learning.novelty import novelty
from rlblocks.learning.regularizers import EWC, agem_project
from rlblocks.learning.returns import (
    blend_errors,
    generalized_advantages,
    lambda_returns,
    td_targets,
)
from rlblocks.learning.targets import hard_update, soft_update

__all__ = [
    "EWC",
    "DoubleQLoss",
    "LinearSchedule",
    "LossResult",
    "QLoss",
    "agem_project",
    "blend_errors",
    "epsilon_greedy",
    "generalized_advantages",
    "hard_update",
    "lambda_returns",
    "novelty",
    "policy_distillation",
    "soft_update",
    "td_targets",
    "value_distillation",
]
