"""Hindsight goals: DQN learns to flip 15 bits, although it is hardly ever rewarded.

An action flips one bit, and the reward is -1 until all match a random goal. Random play almost
never gets there. But every episode ends somewhere, and is a success for an agent that wanted that.
"""

import argparse
import copy

import torch
from torch import nn

from rlblocks import DoubleQLoss, epsilon_greedy, presets, soft_update

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only check that everything runs")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
BITS, steps = (11, 400) if args.quick else (15, 1000)
torch.set_num_threads(1)


# 1. Many games side by side. An observation is a dict of goals, as in Gymnasium-Robotics.
def reached(achieved, desired):
    return (achieved == desired).all(-1)


def compute_reward(achieved, desired):
    return reached(achieved, desired).float() - 1


class BitFlipping:
    def __init__(self, count):
        self.bits, self.goal = torch.rand(2, count, BITS) < 0.5
        self.time = torch.zeros(count)

    def observe(self):
        return {"achieved_goal": self.bits, "desired_goal": self.goal}

    def step(self, action):
        """Returns a row for each game, and starts a new one where one has ended."""
        rows = {"obs": self.observe(), "action": action}
        self.bits, self.time = self.bits ^ (torch.arange(BITS) == action[:, None]), self.time + 1
        rows["next_obs"], rows["reward"] = self.observe(), compute_reward(self.bits, self.goal)
        rows["terminated"], rows["truncated"] = reached(self.bits, self.goal), self.time == BITS
        ended, new = rows["terminated"] | rows["truncated"], BitFlipping(len(action))
        self.bits = torch.where(ended[:, None], new.bits, self.bits)
        self.goal = torch.where(ended[:, None], new.goal, self.goal)
        self.time = torch.where(ended, 0, self.time)
        return rows


# 2. An ordinary Double DQN, which sees the goal beside the bits and knows nothing of hindsight.
class QNetwork(nn.Sequential):
    def forward(self, obs):
        return super().forward(2.0 * torch.cat([obs["achieved_goal"], obs["desired_goal"]], 1) - 1)


def train(buffer):
    torch.manual_seed(args.seed)
    model = QNetwork(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))
    target_model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    loss, games = DoubleQLoss(model, target_model, gamma=0.9), BitFlipping(32)
    for _ in range(steps):
        with torch.no_grad():
            action = epsilon_greedy(model(games.observe()), 0.2)
        buffer.extend(games.step(action), streams=torch.arange(32))  # a stream for each game
        optimizer.zero_grad()
        loss(buffer.sample(128)).loss.backward()
        optimizer.step()
        soft_update(model, target_model=target_model, tau=0.05)
    return model


@torch.no_grad()
def success_rate(model):
    games, solved = BitFlipping(1000), torch.zeros(1000, dtype=torch.bool)
    for _ in range(BITS):
        solved |= games.step(model(games.observe()).argmax(1))["terminated"]
    return solved.float().mean()


# 3. Only the buffer differs. In four rows of five, `presets.hindsight` swaps the goal for the bits
# at a later step of the same episode, and computes the reward and `terminated` again.
buffers = {
    "fifo": presets.fifo(100_000, seed=args.seed),
    "hindsight": presets.hindsight(
        100_000, compute_reward, compute_terminated=reached, seed=args.seed
    ),
}
for name, buffer in buffers.items():
    print(f"{BITS} bits, {name}: solves {success_rate(train(buffer)):.1%} of 1000 new games")
