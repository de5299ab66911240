"""Blind Cliffwalk (Schaul et al., 2016): Q-learning updates to converge, against chain length.

Run `python -m benchmarks.cliffwalk`.
"""

import argparse
import itertools
from functools import partial

import numpy as np

from rlblocks import Buffer, presets
from rlblocks.extras import import_extra

STEP_SIZE = 0.25
TOLERANCE = 1e-3
# Uniform replay takes no feedback, so its rows can be drawn many at a time.
UNIFORM_DRAWS = 1024
BUFFERS = {
    "uniform": presets.fifo,
    "prioritized": partial(presets.prioritized, alpha=1.0, beta=0.0, eps=1e-6),
}


def transitions(length: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    """The steps of all 2^length action sequences, shuffled. The right action alternates."""
    steps = []
    for actions in itertools.product((0, 1), repeat=length):
        for state, action in enumerate(actions):
            steps.append((state, action))
            if action != state % 2:
                break
    state, action = random.permutation(steps).T
    right, last = action == state % 2, state == length - 1
    return {"obs": state, "action": action, "reward": 1.0 * (right & last), "done": last | ~right}


def true_values(length: int) -> np.ndarray:
    """Q* `[length, 2]`."""
    values, states = np.zeros((length, 2)), np.arange(length)
    values[states, states % 2] = (1 - 1 / length) ** (length - 1 - states)
    return values


def updates_to_converge(name: str, length: int, seed: int) -> int:
    """Single-row updates until the mean squared error of Q is under the tolerance."""
    random = np.random.default_rng(seed)
    rows = transitions(length, random)
    buffer: Buffer = BUFFERS[name](len(rows["obs"]), seed=seed)
    buffer.extend(rows)
    gamma, truth = 1 - 1 / length, true_values(length).tolist()
    q = random.normal(0, 0.1, (length, 2)).tolist()
    squares, updates = float(np.square(np.subtract(q, truth)).sum()), 0
    prioritized = "surprise" in buffer.columns
    while True:
        batch = buffer.sample(1 if prioritized else UNIFORM_DRAWS)
        for state, action, reward, done in zip(*(batch[key].tolist() for key in rows), strict=True):
            error = reward + (0 if done else gamma * max(q[state + 1])) - q[state][action]
            gap = q[state][action] - truth[state][action]
            q[state][action] += STEP_SIZE * error
            squares += (gap + STEP_SIZE * error) ** 2 - gap**2
            updates += 1
            if squares / (2 * length) < TOLERANCE:
                return updates
        if prioritized:
            buffer.update_items(batch.ids, {"surprise": [abs(error)]})


def plot(lengths: list[int], updates: dict[str, np.ndarray], path: str) -> None:
    figure = import_extra("matplotlib.figure", "plot").Figure((5, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="chain length", ylabel="updates to converge", yscale="log")
    for name, counts in updates.items():
        axes.plot(lengths, np.median(counts, axis=1), marker="o", label=name)
        axes.fill_between(lengths, counts.min(axis=1), counts.max(axis=1), alpha=0.2)
    axes.legend(title="median and range", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[2, 4, 6, 8, 10, 12])
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--figure", metavar="PNG")
    options = parser.parse_args()
    if options.runs < 1 or not all(2 <= length <= 20 for length in options.lengths):
        parser.error("--runs must be at least 1, and --lengths from 2 to 20")
    updates: dict[str, list[list[int]]] = {name: [] for name in BUFFERS}
    print("| chain length | rows | uniform | prioritized | ratio |\n|---|---|---|---|---|")
    for length in options.lengths:
        for name, counts in updates.items():
            counts.append([updates_to_converge(name, length, seed) for seed in range(options.runs)])
        uniform, prioritized = (np.median(counts[-1]) for counts in updates.values())
        print(
            f"| {length} | {2 ** (length + 1) - 2:,} | {uniform:,.0f} | {prioritized:,.0f} "
            f"| {uniform / prioritized:.1f} |"
        )
    if options.figure:
        plot(options.lengths, {name: np.array(v) for name, v in updates.items()}, options.figure)


if __name__ == "__main__":
    main()
