"""Runs 100 million rows through a prioritized buffer, and checks it against plain arrays.

    python -m benchmarks.soak

Priorities span 1e-8 to 1e8. Exits with 1 unless memory stays flat, every age and priority is exact,
and draws have the right frequencies. With --compress, it runs frames of changing size through a
compressed ring and reservoir instead. Linux only, for its reading of memory.
"""

import argparse
import ctypes
import math
import sys
import time

import numpy as np
import torch

from benchmarks.checkpoint_memory import memory_bytes
from rlblocks import AgePriority, Buffer, PrioritizedSampler, SurprisePriority, presets

ALPHA, ROWS_A_CALL, BATCH, BINS = 0.6, 1000, 256, 100


def frequency_score(buffer: Buffer, priorities: np.ndarray, draws: int) -> float:
    """Chi-squared of the draws, in standard deviations above its mean. `priorities` is a ring.

    Rows are binned in order of priority, so that each bin should be drawn about equally often.
    """
    shares = priorities**ALPHA / (priorities**ALPHA).sum()
    order, bins = priorities.argsort(kind="stable"), np.empty(len(shares), np.int64)
    bins[order] = np.minimum((shares[order].cumsum() - shares[order]) * BINS, BINS - 1)
    expected = np.bincount(bins, shares, BINS) * draws
    seen = np.bincount(bins[buffer.sample(draws).k.numpy() % len(bins)], minlength=BINS)
    used = expected > 0
    degrees = used.sum() - 1
    return (((seen - expected)[used] ** 2 / expected[used]).sum() - degrees) / math.sqrt(
        2 * degrees
    )


def soak(rows: int, capacity: int, draws: int, backend: str) -> list[tuple[str, str, bool]]:
    """Each check's name, what was measured, and whether it passed."""
    buffer = Buffer(
        capacity,
        priorities={"surprise": SurprisePriority(), "age": AgePriority()},
        sampler=PrioritizedSampler("surprise", ALPHA, eps=0, stratified=False),
        seed=0,
        backend=backend,
    )
    rng, model, memory = np.random.default_rng(0), np.zeros(capacity), []
    for start in range(0, rows, ROWS_A_CALL):
        k = np.arange(start, min(start + ROWS_A_CALL, rows))
        model[k % capacity] = surprise = 10 ** rng.uniform(-8, 8, len(k))
        buffer.extend({"k": k, "obs": np.repeat(k[:, None] % 1000, 8, 1), "surprise": surprise})
        batch = buffer.sample(BATCH)
        model[batch.k.numpy() % capacity] = surprise = 10 ** rng.uniform(-8, 8, BATCH)
        buffer.update_items(batch.ids, {"surprise": surprise})
        if start >= 2 * capacity and start % capacity < ROWS_A_CALL:
            memory.append(memory_bytes("VmRSS") / 1e6)

    held, newest = buffer.contents(), torch.arange(rows - capacity, rows)
    whole = torch.equal(held.k, newest) and bool((held.obs == held.k[:, None] % 1000).all())
    aged = torch.equal(buffer.ages(), rows - 1 - newest) and torch.equal(held.age, newest.double())
    places = newest.numpy() % capacity
    checks = [
        (
            "memory",
            f"{memory[0]:.1f} MB after two laps, at most {max(memory):.1f} MB",
            max(memory) < 1.01 * memory[0],
        ),
        ("rows", "the newest, whole", whole),
        ("ages", "exact", aged),
        ("priorities", "exact", np.array_equal(held.surprise.numpy(), model[places])),
    ]
    # Sums that had drifted would show once the large priorities are gone.
    for name, most in (("as they ended", 1e8), ("capped at 1e-7", 1e-7), ("all equal", 1e-8)):
        changed = torch.from_numpy(model[places] > most)
        buffer.update_items(held.ids[changed], {"surprise": np.full(int(changed.sum()), most)})
        model = np.minimum(model, most)
        score = frequency_score(buffer, model, draws)
        checks.append((f"frequencies, {name}", f"{score:+.2f} standard deviations", score < 4))
    return checks


def frames(k: np.ndarray, noise: np.ndarray, period: int) -> np.ndarray:
    """84 x 84 frames whose noisy part grows and shrinks every `period` rows, as a game's may."""
    noisy = (np.abs(k % period / period - 0.5) * 3000 + k * 7919 % 1000).astype(np.int64)
    values = noise[k % len(noise)] * (np.arange(noise.shape[1]) < noisy[:, None])
    return values.reshape(len(k), 84, 84)


def soak_compressed(rows: int, capacity: int, backend: str) -> list[tuple[str, str, bool]]:
    """Freed blocks never fit the next ones exactly, so a heap that fragments would show."""
    noise, checks = np.random.default_rng(0).integers(256, size=(101, 84 * 84), dtype=np.uint8), []
    period = 3 * capacity + 1
    for preset in presets.prioritized, presets.reservoir:
        buffer, memory = preset(capacity, compress=["obs"], seed=0, backend=backend), []
        for start in range(0, rows, 100):
            k = np.arange(start, start + 100)
            buffer.extend({"k": k, "obs": frames(k, noise, period)})
            buffer.sample(32)
            if start % ROWS_A_CALL == 0:
                memory.append(memory_bytes("VmRSS") / 1e6)
        early, batch = max(memory[: 2 * period // ROWS_A_CALL]), buffer.sample(BATCH)
        measured = f"at most {early:.1f} MB in six laps, and {max(memory):.1f} MB in all"
        whole = np.array_equal(batch.obs.numpy(), frames(batch.k.numpy(), noise, period))
        checks.append((f"{preset.__name__}, memory", measured, max(memory) < 1.01 * early))
        checks.append((f"{preset.__name__}, frames", "exact", whole))
        del buffer
        ctypes.CDLL(None).malloc_trim(0)  # or the next buffer could grow unseen
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--capacity", type=int, default=1_000_000)
    parser.add_argument("--draws", type=int, default=2_000_000, help="for each frequency check")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--compress", action="store_true", help="try 1,000,000 rows in 20,000")
    options = parser.parse_args()
    if not ROWS_A_CALL <= options.capacity <= options.rows / 4:
        parser.error(f"--capacity must be from {ROWS_A_CALL} to a quarter of --rows")
    if options.compress:
        checks = soak_compressed(options.rows, options.capacity, options.backend)
    else:
        checks = soak(options.rows, options.capacity, options.draws, options.backend)
    for name, measured, passed in checks:
        print(f"{'ok    ' if passed else 'FAILED'}  {name}: {measured}")
    print(f"{options.rows:,} rows in {time.process_time():.0f} CPU-seconds")
    return 0 if all(passed for *_, passed in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
