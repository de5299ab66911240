"""PPO from the same blocks: a rollout is a buffer that is read in epochs and then cleared.

Needs the extra `gymnasium`.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from rlblocks import Buffer, SamplerWithoutReplacement, generalized_advantages
from rlblocks.adapters.gymnasium import Recorder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only check that everything runs")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
rollouts = 5 if args.quick else 50
torch.manual_seed(args.seed)
torch.set_num_threads(1)
ENVS, STEPS, EPOCHS, CLIP = 8, 128, 8, 0.2

# 1. The buffer holds one rollout. `join="read"` has it keep each environment's steps in order.
buffer = Buffer(STEPS * ENVS, sampler=SamplerWithoutReplacement(), join="read", seed=args.seed)

# 2. The Recorder gives each environment a stream, and stores an episode's true final observation.
# It leaves out the step in which an environment resets, so streams differ in length.
envs = Recorder(gym.make_vec("CartPole-v1", ENVS), buffer)


def network(outputs):
    hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


actor, critic = network(2), network(1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3, fused=True)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, rollouts)

obs, _ = envs.reset(seed=args.seed)
running, returns = np.zeros(ENVS), []
for rollout in range(1, rollouts + 1):
    with torch.no_grad():
        # 3. Collect. Keywords become fields of the row; the zeros keep a place for step 4.
        for _ in range(STEPS):
            policy = Categorical(logits=actor(torch.as_tensor(obs)))
            action = policy.sample()
            obs, reward, terminated, truncated, _ = envs.step(
                action.numpy(), log_prob=policy.log_prob(action), advantage=0.0, target=0.0
            )
            running += reward
            returns += running[terminated | truncated].tolist()
            running[terminated | truncated] = 0

        # 4. `rollout` gives `[time, streams, ...]`, where `mask` is false after a stream's last
        # step. `update_items` writes fields as it does priorities, and skips that padding.
        steps = buffer.rollout()
        values, next_values = critic(steps.obs)[..., 0], critic(steps.next_obs)[..., 0]
        advantages = generalized_advantages(
            steps.reward, values, next_values, steps.terminated, steps.truncated, 0.98, 0.9
        )
        std, mean = torch.std_mean(advantages[steps.mask])
        normalized = (advantages - mean) / (std + 1e-8)
        buffer.update_items(steps.ids, {"advantage": normalized, "target": advantages + values})

    # 5. Learn. An epoch yields every row once, in a new order each time.
    for _ in range(EPOCHS):
        for batch in buffer.epoch(128):
            log_prob = Categorical(logits=actor(batch.obs)).log_prob(batch.action)
            ratio = (log_prob - batch.log_prob).exp()
            gain = torch.min(
                ratio * batch.advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * batch.advantage
            )
            value_loss = (critic(batch.obs)[:, 0] - batch.target).square()
            optimizer.zero_grad()
            (0.5 * value_loss - gain).mean().backward()
            optimizer.step()
    schedule.step()

    # 6. The policy has changed, so these rows are spent.
    buffer.clear()
    if rollout % 5 == 0 or rollout == 1:
        print(f"step {rollout * STEPS * ENVS:>6}: return {np.mean(returns[-20:]):.0f}")
