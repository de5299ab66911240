"""Lifelong learning: your own curriculum and your own buffer, against FIFO and `lifelong`.

An agent learns to cross a lava gap, then spends longer among moving obstacles. Does it still
cross the gap? Needs the extra `experiments`, and takes a few minutes (seconds with --quick).
"""

import argparse
from pathlib import Path

from rlblocks import Buffer, DropLowest
from rlblocks.experiments import Experiment, Task, plot_results, run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only check that everything runs")
quick = parser.parse_args().quick
out = Path("results", "tutorial-4-quick" if quick else "tutorial-4")

# 1. The curriculum: Gymnasium ids, or functions that return an environment.
steps = 150 if quick else 5000
tasks = [
    Task("MiniGrid-LavaGapS5-v0", steps, name="lava", max_steps=50),
    Task("MiniGrid-Dynamic-Obstacles-Random-5x5-v0", 2 * steps, name="obstacles", max_steps=50),
]


# 2. A buffer of your own. Keeping the rows with the highest random keys gives a uniform sample
# of history. Here a step that ends an episode draws the higher of two keys, which doubles its
# chance to stay: such steps are rare, and all the reward comes from them.
def keep_endings(capacity, seed):
    def key(rows, table):
        return rows.random() ** (1 / (1 + rows["terminated"]))

    return Buffer(capacity, priorities={"key": key}, eviction=DropLowest("key"), seed=seed)


# 3. The experiment: every method on every seed. A method is a buffer with an agent, which is Double
# DQN unless you give another. "lifelong" holds the network near the Q-values that it gave earlier
# tasks when they ended; the last method tries that idea with your buffer.
experiment = Experiment(
    tasks=tasks,
    methods=[
        "fifo",
        "lifelong",
        keep_endings,
        {"name": "anchored", "buffer": keep_endings, "agent": {"frozen_anchor": 3}},
    ],
    seeds=[0] if quick else [0, 1],
    capacity=steps // 5,
    evaluation_episodes=2 if quick else 100,
    curve_episodes=2 if quick else 20,
    curve_points=2 if quick else 10,
)

# 4. Seeds run in parallel, and are saved as they go: interrupt this script, start it again, and it
# goes on. After changing a setting or the buffer, give another folder.
results = run(experiment, out, workers=1 if quick else None)
print(results.table(baseline="fifo"))

# 5. Results are plain arrays: success is [seeds, stages, tasks].
for name in results.buffers:
    learned, kept = results.success(name)[:, :, 0].mean(axis=0)
    print(f"{name}: success on lava was {learned:.2f} after its training, {kept:.2f} at the end")

# 6. Each task's success over training, and below it each task's share of the memory.
plot_results(results).savefig(out / "figure.png")
print(f"Figure: {out / 'figure.png'}")
