"""Compose a buffer: one surprise column decides both which rows stay and which are replayed.

A Q-network learns from random play on CartPole. The steps at which the pole falls are rare and hard
to predict: watch a small buffer collect them. Needs the extras `gymnasium` and `plot`.
"""

import argparse
import copy

import gymnasium as gym
import torch
from torch import nn

from rlblocks import (
    Buffer,
    DoubleQLoss,
    DropLowest,
    PrioritizedSampler,
    SurprisePriority,
    soft_update,
)
from rlblocks.adapters.gymnasium import Recorder
from rlblocks.plots import plot_contents

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only check that everything runs")
capacity, steps = (100, 1500) if parser.parse_args().quick else (1000, 20_000)
torch.manual_seed(0)
torch.set_num_threads(1)

# 1. A buffer makes independent decisions, and each is a block. Blocks meet through named columns
# of priorities. No preset is this buffer: `presets.surprise` replays uniformly, and
# `presets.prioritized` drops the oldest row.
buffer = Buffer(
    capacity,
    # What is a row worth? On arrival, the most seen so far; later, what the learner writes.
    priorities={"surprise": SurprisePriority()},
    # Which row leaves? The one that is lowest in that column now.
    eviction=DropLowest("surprise"),
    # Which rows are replayed? The higher in that column, the more often.
    sampler=PrioritizedSampler("surprise", alpha=0.6, beta=0.4),
    seed=0,
)

# 2. A learner, as in tutorial 1.
model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))
target_model = copy.deepcopy(model)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
loss = DoubleQLoss(model, target_model, gamma=0.9)

# 3. Play at random and learn. The one `update_items` steers both the eviction and the sampler.
env = Recorder(gym.make("CartPole-v1"), buffer)
env.reset(seed=0)
env.action_space.seed(0)
falls = 0
for step in range(steps):
    _, _, terminated, truncated, _ = env.step(env.action_space.sample())
    falls += terminated
    if terminated or truncated:
        env.reset()

    if step % 2 == 0 and buffer.can_sample(64):
        batch = buffer.sample(64)
        result = loss(batch)
        buffer.update_items(batch.ids, {"surprise": result.td_error.abs()})
        optimizer.zero_grad()
        result.loss.backward()
        optimizer.step()
        soft_update(model, target_model=target_model, tau=0.05)

# 4. Look inside. `contents` is a batch of every held row, with the columns as fields.
held, replayed = buffer.contents(), buffer.sample(10_000)
print(buffer.describe(by="terminated"))
print(f"\nFalls among the steps played: {falls / steps:.1%}")
print(f"Falls among the rows held: {held.terminated.float().mean():.1%}")
print(f"Falls among the rows replayed: {replayed.terminated.float().mean():.1%}")
print(f"The oldest row is {buffer.ages().max()} steps old; under FIFO it would be {capacity - 1}")

# 5. The same as a picture. Importance weights undo the sampler's bias but not the eviction's, so
# this learner sees a world in which poles fall too often. `presets.dual_memory(keep="surprise")`
# tempers that with a share of recent rows.
plot_contents(buffer, by="terminated").savefig("contents.png")
print("Figure: contents.png")
