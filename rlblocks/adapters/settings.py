"""Refuses assignments to a trainer's buffer that would do nothing. Not public."""

from typing import Any

_OF_THE_SAMPLER = {"alpha", "beta", "eps"}
_OF_THE_BUFFER = {"gamma", "n_step", "n_steps", "frame_stack", "stack_num", "capacity", "preset"}
_SET_ONCE = {"buffer", "buffer_num", "buffer_size", "maxsize", "optimize_memory_usage"}


class CheckedSettings:
    """Other names pass, as the libraries keep attributes of their own on a buffer."""

    def __setattr__(self, name: str, value: Any) -> None:
        # TorchRL and Tianshou call theirs `_alpha` and `_beta`, which their users assign.
        if (bare := name.lstrip("_")) in _OF_THE_SAMPLER:
            raise AttributeError(f"{bare} belongs to the sampler: set .buffer.sampler.{bare}")
        if name in _OF_THE_BUFFER or (name in _SET_ONCE and name in vars(self)):
            raise AttributeError(f"{name} is fixed: give it when you build the buffer")
        super().__setattr__(name, value)
