"""Writing to a buffer from other processes of the same machine."""

from rlblocks.writers.handle import Writer

__all__ = ["Writer"]
