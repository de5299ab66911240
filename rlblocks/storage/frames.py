"""Images that are stored once, though each is one step's `next_obs` and another's `obs`.

Equal frames are found by their bytes, so it does not matter how steps are joined, or whether their
streams are named.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlblocks.storage.blobs import BLOB_BYTES, GROWTH, Blobs, refusing_rows
from rlblocks.storage.fields import Field
from rlblocks.storage.nesting import Key, renamed, root

_LEAST_IMAGE, _LEAST_VECTOR = 512, 4096  # bytes, below which a blob costs more than it saves
_MOST_HINTS = 2**17


def image_pairs(fields: Mapping[Key, Field], obs: str, next_obs: str) -> dict[Key, Key]:
    """For each key of `obs` that is worth storing once, its key of `next_obs`."""
    pairs = {key: renamed(key, next_obs) for key in fields if root(key) == obs != next_obs}
    return {
        key: next_key
        for key, next_key in pairs.items()
        if (field := fields[key]) == fields.get(next_key) and field.dtype and not field.ragged
        if field.nbytes > (_LEAST_IMAGE if len(field.shape) > 1 else _LEAST_VECTOR)
    }


def pair_bytes(count: int, field: Field) -> int:
    """What `count` rows of a pair take, if each has one new frame."""
    return count * (field.nbytes + BLOB_BYTES + 2 * 8) + 4 * _hint_count(count)


def _hint_count(rows: int) -> int:
    return min(8 * rows + 1024, _MOST_HINTS)


class SharedFrames:
    """Makes a row's `obs` the very blob of a held row's `next_obs`, where the two are equal."""

    def __init__(self, obs: Blobs, next_obs: Blobs) -> None:
        self.obs, self.next_obs = obs, next_obs
        # By a frame's fingerprint, the last slot that got it as `next_obs`. A wrong hint costs
        # only memory, so they are neither saved nor taken back.
        self.hints = np.zeros(_hint_count(len(obs)), np.uint32)
        generator = np.random.default_rng(0)
        self.factors = generator.integers(2**64, size=obs.row_bytes // 8, dtype=np.uint64) | 1

    def encode(self, obs: Any, next_obs: Any, slots: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The blobs of rows `[n, ...]` that go to `slots`; `None` for the spare slot.

        Raises `DoesNotFitError` if memory is running out.
        """
        obs, next_obs = self.obs.rows(obs), self.next_obs.rows(next_obs)
        blobs, next_blobs = np.empty(len(slots), object), np.empty(len(slots), object)
        coming: dict[int, bytes] = {}
        hints, held = self.hints, self.next_obs.blobs
        places = zip(slots, self._places(obs), self._places(next_obs), strict=True)
        GROWTH.note(obs.nbytes)
        with refusing_rows():
            for at, (slot, place, next_place) in enumerate(places):
                if slot < len(held) - 1:
                    earlier, blob = hints.item(place), self.obs.blob(obs[at])
                    known = coming.get(earlier) or held[earlier]
                    blobs[at] = known if known == blob else blob
                    next_blobs[at] = coming[slot] = self.next_obs.blob(next_obs[at])
                    hints[next_place] = slot % 2**32
        return blobs, next_blobs

    def _places(self, rows: np.ndarray) -> list[int]:
        words = rows[:, : 8 * len(self.factors)].view(np.uint64)
        # Modulo an odd number, so that every bit of the fingerprint counts.
        return [each % (len(self.hints) - 1) for each in (words @ self.factors).tolist()]

    def sources(self, count: int) -> np.ndarray:
        """For each of the first slots, the last whose `next_obs` equals its `obs`, or -1."""
        slots = {blob: slot for slot, blob in enumerate(self.next_obs.blobs[:count])}
        found = (slots.get(blob, -1) for blob in self.obs.blobs[:count])
        return np.fromiter(found, np.int64, count)
