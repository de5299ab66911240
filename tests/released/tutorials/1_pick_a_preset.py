"""Pick a preset: Double DQN with prioritized replay solves CartPole.

Needs the extra `gymnasium`.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rlblocks import DoubleQLoss, LinearSchedule, epsilon_greedy, presets, soft_update
from rlblocks.adapters.gymnasium import Recorder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only check that everything runs")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
steps, report_every = (1000, 1000) if args.quick else (40_000, 1000)
torch.manual_seed(args.seed)
torch.set_num_threads(1)  # more only slow a network this small

# 1. The buffer. It keeps the newest rows and replays the surprising ones more often. With `gamma`
# and `n_step`, a replayed row covers ten steps, and brings the `discount` that goes with them.
buffer = presets.prioritized(50_000, alpha=0.6, gamma=0.99, n_step=10, seed=args.seed)

# 2. The environment. A Recorder stands in for it, and calls `buffer.add` on each step with `obs`,
# `action`, `reward`, `next_obs`, `terminated` and `truncated`.
env = Recorder(gym.make("CartPole-v1"), buffer)


# 3. The agent.
class QNetwork(nn.Sequential):
    def forward(self, obs):
        return super().forward(obs * torch.tensor([1, 1, 10, 1]))  # the pole's angle is small


model = QNetwork(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
target_model = copy.deepcopy(model)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True)
loss = DoubleQLoss(model, target_model, criterion=nn.MSELoss(reduction="none"))
epsilon = LinearSchedule(1.0, 0.05, steps=3000)
beta = LinearSchedule(0.4, 1.0, steps=steps)


@torch.no_grad()
def evaluate(seed):
    """The mean return of the greedy policy over 100 episodes, played side by side."""
    envs = gym.make_vec("CartPole-v1", 100)
    obs, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(100), np.ones(100, bool)
    while playing.any():
        actions = model(torch.as_tensor(obs)).argmax(1)
        obs, reward, terminated, truncated, _ = envs.step(actions.numpy())
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


# 4. The loop.
obs, _ = env.reset(seed=args.seed)
for step in range(1, steps + 1):
    with torch.no_grad():
        action = epsilon_greedy(model(torch.as_tensor(obs)), epsilon(step))
    obs, _, terminated, truncated, _ = env.step(action.item())
    if terminated or truncated:
        obs, _ = env.reset()

    if step % 2 == 0 and buffer.can_sample(500):
        buffer.sampler.beta = beta(step)
        batch = buffer.sample(128)
        result = loss(batch)
        # The loss has computed the TD errors already, so new priorities cost no forward pass.
        buffer.update_items(batch.ids, {"surprise": result.td_error.abs()})
        optimizer.zero_grad()
        result.loss.backward()  # the mean, weighted by `batch.weights`
        optimizer.step()
        soft_update(model, target_model=target_model, tau=0.02)

    if step % report_every == 0:
        score = evaluate(seed=step)
        print(f"step {step:>6}: return {score:.0f}")
        if score >= 495:
            break

# 5. The result, on episodes that had no say in when to stop. CartPole counts as solved at 475.
score = evaluate(seed=0)
print(f"{'Solved' if score >= 475 else 'Not solved'}: mean return {score:.1f} after {step} steps\n")
print(buffer.describe())
