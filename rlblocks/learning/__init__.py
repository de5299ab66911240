"""Small helpers for learning from a buffer's batches."""

from rlblocks.learning.exploration import LinearSchedule, epsilon_greedy
from rlblocks.learning.losses import DoubleQLoss, LossResult, QLoss
from rlblocks.learning.returns import blend_errors, generalized_advantages, lambda_returns
from rlblocks.learning.targets import hard_update, soft_update

__all__ = [
    "DoubleQLoss",
    "LinearSchedule",
    "LossResult",
    "QLoss",
    "blend_errors",
    "epsilon_greedy",
    "generalized_advantages",
    "hard_update",
    "lambda_returns",
    "soft_update",
]
