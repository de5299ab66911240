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

# 1. The buffer holds one rollout. Only the sampler differs from a DQN's.
buffer = Buffer(STEPS * ENVS, sampler=SamplerWithoutReplacement(), seed=args.seed)

# 2. Environments that reset within the step give a row each on every step, so a rollout is a full
# grid `[STEPS, ENVS]`. The Recorder stores an episode's true final observation as `next_obs`.
same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
envs = Recorder(gym.make_vec("CartPole-v1", ENVS, "sync", vector_kwargs=same_step), buffer)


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

        # 4. `contents` gives the rows oldest first, and `update_items` writes fields as it does
        # priorities. A truncated step bootstraps from its `next_obs`; a terminated one does not.
        rows = buffer.contents()
        values, next_values = critic(rows.obs)[:, 0], critic(rows.next_obs)[:, 0]
        flat = rows.reward, values, next_values, rows.terminated, rows.truncated
        grids = [field.view(STEPS, ENVS) for field in flat]
        advantages = generalized_advantages(*grids, gamma=0.98, lam=0.9).view(-1)
        normalized = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        buffer.update_items(rows.ids, {"advantage": normalized, "target": advantages + values})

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
