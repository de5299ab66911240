"""What must outlive any shard, and the rate limit. No row passes through here."""

import asyncio
from collections.abc import Callable
from typing import Any

import attrs


@attrs.frozen
class Failure:
    """One death of a shard.

    Attributes:
        rows_lost: Rows written to it since its checkpoint. Shards report their count ten times a
            second, so the very last rows may be missing from it.
        checkpoint: The file that it returned from, or `None` if it returned empty.
        problem: Why its checkpoint could not be read, if so. The rows in that are lost too.
    """

    shard: int
    rows_lost: int
    checkpoint: str | None
    problem: str | None = None

    def __str__(self) -> str:
        how = f"from {self.checkpoint}" if self.checkpoint else "empty"
        why = f", as its checkpoint cannot be read ({self.problem})" if self.problem else ""
        return (
            f"shard {self.shard} died and returned {how}{why}; "
            f"at least {self.rows_lost:,} rows written to it were lost"
        )


@attrs.define
class Record:
    """Of one shard. A life lasts from a start or a load to the next."""

    life: int = 0
    reserved: int = 0  # above every id that any of its lives has handed out
    written: int = 0  # rows in this life
    saved: int = 0  # how many of those the checkpoint has
    checkpoint: str | None = None
    trusted: bool = False


class Coordinator:
    """An actor whose methods all run on one event loop."""

    def __init__(self, shards: int, min_size: int, ratio: float | None, slack: float) -> None:
        self._records = [Record() for _ in range(shards)]
        self._failures: list[Failure] = []
        self._settings: dict[str, Any] = {}
        self._ratio, self._slack = ratio or 0.0, slack
        self._owed = -self._ratio * min_size  # rows that learners may yet sample
        self._changed = asyncio.Condition()

    # Lives and ids

    async def begin(self, shard: int, loaded: bool = False) -> tuple[Record, dict[str, Any]]:
        """Starts a life, whose ids begin at `reserved`. Also returns the sampler's settings."""
        record = self._records[shard]
        if record.life and not loaded:
            self._failures.append(Failure(shard, record.written - record.saved, record.checkpoint))
        record.life, record.written, record.saved = record.life + 1, 0, 0
        return attrs.evolve(record), self._settings

    async def reserve(self, shard: int, life: int, bound: int) -> None:
        record = self._records[shard]
        if life != record.life:
            raise RuntimeError(f"shard {shard} was given up for dead and has been replaced")
        record.reserved = max(record.reserved, bound)

    async def note(self, shard: int, life: int, written: int) -> None:
        record = self._records[shard]
        if life == record.life:
            record.written = max(record.written, written)

    async def unreadable(self, shard: int, problem: str) -> None:
        last = max(i for i, failure in enumerate(self._failures) if failure.shard == shard)
        self._failures[last] = attrs.evolve(self._failures[last], checkpoint=None, problem=problem)

    async def failures(self) -> list[Failure]:
        return list(self._failures)

    async def set_sampler(self, settings: dict[str, Any]) -> None:
        self._settings = self._settings | settings

    # Checkpoints

    async def saved(self, files: list[str], counts: list[tuple[int, int]]) -> None:
        for record, file, (life, written) in zip(self._records, files, counts, strict=True):
            record.checkpoint, record.trusted = file, True  # the shard wrote it itself
            if life == record.life:
                record.written, record.saved = max(record.written, written), written

    async def loaded(self, files: list[str], reserved: list[int], trusted: bool) -> None:
        for record, file, bound in zip(self._records, files, reserved, strict=True):
            record.checkpoint, record.trusted = file, trusted
            record.reserved = max(record.reserved, bound)
        self._settings = {}
        await self._owe(-self._owed)

    # The rate limit. A call of any size passes while the balance is within the slack, so writers
    # and learners are never both held.

    async def admit_write(self, rows: int, seconds: float) -> bool:
        return await self._admit(lambda: self._owed <= self._slack, rows * self._ratio, seconds)

    async def admit_sample(self, rows: int, seconds: float) -> bool:
        return await self._admit(lambda: self._owed >= -self._slack, -rows, seconds)

    async def refund(self, rows: int) -> None:
        """For rows that were admitted but never written."""
        await self._owe(-rows * self._ratio)

    async def starve(self) -> None:
        """A learner has too few rows to draw from, so writers must not wait for it."""
        await self._owe(-max(self._owed, 0))

    async def _admit(self, allowed: Callable[[], bool], amount: float, seconds: float) -> bool:
        async with self._changed:
            try:
                async with asyncio.timeout(seconds):
                    await self._changed.wait_for(allowed)
            except TimeoutError:
                return False
            self._owed += amount
            self._changed.notify_all()
        return True

    async def _owe(self, amount: float) -> None:
        self._owed += amount
        async with self._changed:
            self._changed.notify_all()
