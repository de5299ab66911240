"""What the buffers for the three trainers share. Not public."""

import functools
from typing import Any

from rlblocks.adapters.feedback import Feedback
from rlblocks.adapters.stacks import StackDetector

_OF_THE_SAMPLER = {"alpha", "beta", "eps"}
_OF_THE_BUFFER = {"gamma", "n_step", "n_steps", "frame_stack", "stack_num", "capacity", "preset"}
_SET_ONCE = {"buffer", "buffer_num", "buffer_size", "maxsize", "optimize_memory_usage"}


class TrainerBuffer:
    """Its watchers are made at first use, so that a pickle need not hold them."""

    @functools.cached_property
    def _feedback(self) -> Feedback:
        return Feedback()

    @functools.cached_property
    def _stacks(self) -> StackDetector:
        return StackDetector()

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses settings that would do nothing. The libraries keep other attributes here."""
        # TorchRL and Tianshou call theirs `_alpha` and `_beta`, which their users assign.
        if (bare := name.lstrip("_")) in _OF_THE_SAMPLER:
            raise AttributeError(f"{bare} belongs to the sampler: set .buffer.sampler.{bare}")
        if name in _OF_THE_BUFFER or (name in _SET_ONCE and name in vars(self)):
            raise AttributeError(f"{name} is fixed: give it when you build the buffer")
        super().__setattr__(name, value)
