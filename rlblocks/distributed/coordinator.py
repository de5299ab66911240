"""What must outlive any shard, and the rate limit. No row passes through here."""

import asyncio
import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from rlblocks.distributed.cluster import ray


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
    request: str = ""  # that began this life, and may come again if its answer was lost


class Coordinator:
    """An actor whose methods all run on one event loop.

    It may die too. So it writes its records to `folder` before it answers, and callers repeat a
    call that got no answer. Only the counts of rows and the balance are written a little later.
    """

    def __init__(
        self, folder: Path, shards: int, min_size: int, ratio: float | None, slack: float
    ) -> None:
        self._records = [Record() for _ in range(shards)]
        self._failures: list[Failure] = []
        self._settings: dict[str, Any] = {}
        self._ratio, self._slack = ratio or 0.0, slack
        self._owed = -self._ratio * min_size  # rows that learners may yet sample
        self._changed = asyncio.Condition()
        self._file, self._write_is_due, self._forgot = folder / "records", False, False
        try:
            kept = ray.cloudpickle.loads(self._file.read_bytes())
            self._records, self._failures, self._settings, self._owed = kept
        except FileNotFoundError:
            # Ray warns of its own use of a deprecated property here.
            with warnings.catch_warnings(action="ignore"):
                self._forgot = ray.get_runtime_context().was_current_actor_reconstructed

    def _require_records(self) -> None:
        if self._forgot:  # going on could hand out an id again
            raise RuntimeError(
                f"the shards' coordinator died, and its records, {self._file}, are gone; "
                "start new Shards and load the last save"
            )

    def _write(self) -> None:
        self._require_records()
        self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft = self._file.with_suffix(".partial")
        kept = self._records, self._failures, self._settings, self._owed
        draft.write_bytes(ray.cloudpickle.dumps(kept))
        draft.replace(self._file)

    def _write_soon(self) -> None:
        def write() -> None:
            self._write_is_due = False
            with contextlib.suppress(OSError, RuntimeError):
                if self._file.exists():  # or the shards were just closed
                    self._write()

        if not self._write_is_due:
            self._write_is_due = True
            asyncio.get_running_loop().call_later(0.1, write)

    # Lives and ids

    async def begin(self, shard: int, loaded: bool, request: str) -> tuple[Record, dict[str, Any]]:
        """Starts a life, whose ids begin at `reserved`. Also returns the sampler's settings."""
        record = self._records[shard]
        if request != record.request:
            if record.life and not loaded:
                lost = record.written - record.saved
                self._failures.append(Failure(shard, lost, record.checkpoint))
            record.life, record.written, record.saved = record.life + 1, 0, 0
            record.request = request
        self._write()
        return attrs.evolve(record), self._settings

    async def reserve(self, shard: int, life: int, bound: int) -> None:
        self._require_records()
        record = self._records[shard]
        if life != record.life:
            raise RuntimeError(f"shard {shard} was given up for dead and has been replaced")
        record.reserved = max(record.reserved, bound)
        self._write()

    async def note(self, shard: int, life: int, written: int) -> None:
        record = self._records[shard]
        if life == record.life:
            record.written = max(record.written, written)
            self._write_soon()

    async def unreadable(self, shard: int, problem: str) -> None:
        last = max(i for i, failure in enumerate(self._failures) if failure.shard == shard)
        self._failures[last] = attrs.evolve(self._failures[last], checkpoint=None, problem=problem)
        self._write()

    async def failures(self) -> list[Failure]:
        self._require_records()
        return list(self._failures)

    async def set_sampler(self, settings: dict[str, Any]) -> None:
        self._settings = self._settings | settings
        self._write()

    # Checkpoints

    async def saved(self, files: list[str], counts: list[tuple[int, int]]) -> None:
        for record, file, (life, written) in zip(self._records, files, counts, strict=True):
            record.checkpoint, record.trusted = file, True  # the shard wrote it itself
            if life == record.life:
                record.written, record.saved = max(record.written, written), written
        self._write()

    async def loaded(self, files: list[str], reserved: list[int], trusted: bool) -> None:
        for record, file, bound in zip(self._records, files, reserved, strict=True):
            record.checkpoint, record.trusted = file, trusted
            record.reserved = max(record.reserved, bound)
        self._settings = {}
        await self._owe(-self._owed)
        self._write()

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
        self._write_soon()
        return True

    async def _owe(self, amount: float) -> None:
        self._owed += amount
        self._write_soon()
        async with self._changed:
            self._changed.notify_all()
