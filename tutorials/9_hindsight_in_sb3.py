"""Hindsight goals for Stable-Baselines3's own DQN, on its own bit flipping environment.

Needs the extra `sb3`.
"""

import argparse

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy

from rlblocks import presets
from rlblocks.adapters.sb3 import ReplayBuffer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only check that everything runs")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
BITS, steps = (6, 2400) if args.quick else (15, 16_000)
torch.set_num_threads(1)


# 1. The environment's rules, for tensors `[n, BITS]` of goals.
def reached(achieved, desired):
    return (achieved == desired).all(-1)


def compute_reward(achieved, desired):
    return reached(achieved, desired).float() - 1


def games(seed):
    return make_vec_env(BitFlippingEnv, 8, seed=seed, env_kwargs={"n_bits": BITS})


def success_rate(model):
    returns, lengths = evaluate_policy(
        model, games(args.seed + 100), 200, return_episode_rewards=True
    )
    return sum(total > -length for total, length in zip(returns, lengths, strict=True)) / 200


# 2. The adapter takes the place of `HerReplayBuffer`. It can sample before any episode has ended.
model = DQN(
    "MultiInputPolicy",
    games(args.seed),
    replay_buffer_class=ReplayBuffer,
    replay_buffer_kwargs={
        "preset": presets.hindsight,
        "compute_reward": compute_reward,
        "compute_terminated": reached,
    },
    buffer_size=100_000,
    batch_size=128,
    learning_rate=3e-3,
    gamma=0.9,
    train_freq=1,
    target_update_interval=200,
    exploration_final_eps=0.2,
    policy_kwargs={"net_arch": [256]},
    seed=args.seed,
)
print(f"Before training: solves {success_rate(model):.1%} of 200 games")
print(f"After training: solves {success_rate(model.learn(steps)):.1%} of 200 games")
