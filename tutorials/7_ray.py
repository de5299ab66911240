"""Scaling out: many collectors and one learner share a prioritized buffer on Ray.

Runs on this machine, or on a cluster with --address. Needs the extras `ray` and `gymnasium`.
For collectors on one machine only, `buffer.writer` needs no Ray: see docs/processes.md.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import ray
import torch
from torch import nn

from rlblocks import DoubleQLoss, prefetch, presets, soft_update
from rlblocks.distributed import Shards

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only check that everything runs")
parser.add_argument("--address", help="a Ray cluster to join")
arguments = parser.parse_args()
collectors, chunks = (2, 12) if arguments.quick else (4, 160)
CHUNK, BATCH, MIN_SIZE, SAMPLES_PER_INSERT = 50, 128, 1000, 16
torch.manual_seed(0)
torch.set_num_threads(1)

# 1. Any buffer becomes a set of shards. The rate limit holds back whichever side is ahead, so each
# row is replayed as often on a laptop as on a cluster.
shards = Shards(
    lambda shard: presets.prioritized(25_000, gamma=0.99, n_step=3, seed=shard),
    count=2,
    address=arguments.address,
    min_size=MIN_SIZE,
    samples_per_insert=SAMPLES_PER_INSERT,
    slack=2000,
    timeout=300,
    seed=0,
)


# 2. The learner posts its weights where the collectors can fetch them.
@ray.remote(num_cpus=0)
class Board:
    def post(self, weights):
        self.weights = weights

    def fetch(self):
        return self.weights


def network():
    return nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )


model, board = network(), Board.remote()
ray.get(board.post.remote(nn.utils.parameters_to_vector(model.parameters()).numpy(force=True)))


# 3. A collector is a stream of its own, so n-step returns never join two collectors' steps. `send`
# does not wait for the shard; leaving the `with` block does.
@ray.remote(num_cpus=0)
def collect(shards, board, stream, epsilon):
    env, policy, random = gym.make("CartPole-v1"), network(), np.random.default_rng(stream)
    (obs, _), returns = env.reset(seed=stream), [0.0]
    with shards, torch.no_grad():
        for _ in range(chunks):
            weights = torch.tensor(ray.get(board.fetch.remote()))
            nn.utils.vector_to_parameters(weights, policy.parameters())
            steps = []
            for _ in range(CHUNK):
                action = int(policy(torch.from_numpy(obs)).argmax())
                if random.random() < epsilon:
                    action = int(random.integers(2))
                next_obs, reward, terminated, truncated, _ = env.step(action)
                steps.append((obs, action, reward, next_obs, terminated, truncated))
                obs, returns[-1] = next_obs, returns[-1] + reward
                if terminated or truncated:
                    obs, _ = env.reset()
                    returns.append(0.0)
            names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
            columns = map(np.array, zip(*steps, strict=True))
            shards.send(dict(zip(names, columns, strict=True)), streams=stream)
    return returns[:-1]


epsilons = np.geomspace(0.4, 0.02, collectors)
running = [collect.remote(shards, board, i, epsilon) for i, epsilon in enumerate(epsilons)]

# 4. The learner's loop is that of a single buffer. A thread fetches the next batches meanwhile.
target = copy.deepcopy(model)
loss, optimizer = DoubleQLoss(model, target), torch.optim.Adam(model.parameters(), 1e-3)
updates = (collectors * chunks * CHUNK - MIN_SIZE) * SAMPLES_PER_INSERT // BATCH
with prefetch(lambda: shards.sample(BATCH)) as batches:
    for update in range(updates):
        batch = next(batches)
        result = loss(batch)
        shards.update_items(batch.ids, {"surprise": result.td_error.abs()})
        optimizer.zero_grad()
        result.loss.backward()
        optimizer.step()
        soft_update(model, target_model=target, tau=0.02)
        if update % 20 == 0:
            board.post.remote(nn.utils.parameters_to_vector(model.parameters()).numpy(force=True))

for epsilon, returns in zip(epsilons, ray.get(running), strict=True):
    first, last = np.mean(returns[:5]), np.mean(returns[-5:])
    print(
        f"epsilon {epsilon:.2f}: mean return {first:.0f} in the first 5 episodes, {last:.0f} last"
    )
print(f"{updates} updates; the shards hold {shards.sizes()} rows")
shards.close()
ray.shutdown()
