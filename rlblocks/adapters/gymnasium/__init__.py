"""Feeds a buffer from anything with Gymnasium's `reset` and `step`, without importing it."""

from rlblocks.adapters.gymnasium.recorder import Recorder

__all__ = ["Recorder"]
