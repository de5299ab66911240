"""Buffers spread over Ray actors. Needs the extra `ray`."""

from rlblocks.distributed.cluster import connect
from rlblocks.distributed.coordinator import Failure
from rlblocks.distributed.shards import Shards
from rlblocks.distributed.writer import ShardWarning

__all__ = ["Failure", "ShardWarning", "Shards", "connect"]
