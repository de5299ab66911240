"""Slices: a recurrent world model learns what no single step shows.

CartPole's velocities are hidden, so the next position can be predicted only from several steps in
a row. Needs the extra `gymnasium`.
"""

import argparse

import gymnasium as gym
import torch
from torch import nn

from rlblocks import blend_errors, presets
from rlblocks.adapters.gymnasium import Recorder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only check that everything runs")
steps, updates = (150, 150) if parser.parse_args().quick else (2000, 1000)
torch.manual_seed(0)
torch.set_num_threads(1)
BURN_IN, LENGTH = 4, 12


# 1. Eight environments write to one buffer, a step at a time. Each is a stream of its own, and a
# slice never joins two streams or two episodes.
def play(buffer, steps, seed):
    envs = gym.make_vec("CartPole-v1", 8)
    envs = gym.wrappers.vector.TransformObservation(envs, lambda obs: 10 * obs[:, [0, 2]])
    envs = Recorder(envs, buffer)
    envs.reset(seed=seed)
    envs.action_space.seed(seed)
    for _ in range(steps):
        envs.step(envs.action_space.sample())
    return buffer


# 2. The capacity counts steps, each stored once however many slices it lies in. `burn_in` puts
# earlier steps before each slice, to warm up a recurrent state. With `ends="pad"` a slice starts
# at every step, so that an episode's last steps are replayed as often as the others. (`"cross"`
# would run on into the next episode.) `presets.slices` is the same without priorities.
buffer = presets.prioritized_slices(20_000, LENGTH, burn_in=BURN_IN, ends="pad", seed=0)
play(buffer, steps, seed=0)
print(buffer.sample(32))


# 3. The model predicts each step's movement. `batch.mask` is false where there is no step: before
# an episode's start and after its end. The state must not move there.
class WorldModel(nn.Module):
    def __init__(self, remembers):
        super().__init__()
        self.remembers = remembers
        self.cell, self.head = nn.GRUCell(3, 32), nn.Linear(32, 2)

    def forward(self, batch):
        """The squared error `[batch, BURN_IN + LENGTH]` of each prediction."""
        inputs = torch.cat([batch.obs, 2 * batch.action[..., None] - 1], dim=-1)
        state, states = torch.zeros(len(batch), 32), []
        for step in range(BURN_IN + LENGTH):
            if step == BURN_IN:
                state = state.detach()  # no gradient flows into the burn-in
            moved = self.cell(inputs[:, step], state if self.remembers else None)
            state = torch.where(batch.mask[:, step, None], moved, state)
            states.append(state)
        movement = 10 * (batch.next_obs - batch.obs)
        return (self.head(torch.stack(states, dim=1)) - movement).square().mean(-1)


# 4. Learn from the steps after the burn-in. Weights are one a slice, and so are the priorities:
# `blend_errors` mixes a slice's largest error with its mean.
def train(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        batch = buffer.sample(32)
        errors, mask = model(batch)[:, BURN_IN:], batch.mask[:, BURN_IN:]
        buffer.update_items(batch.ids, {"surprise": blend_errors(errors, mask=mask)})
        optimizer.zero_grad()
        ((batch.weights[:, None] * errors * mask).sum() / mask.sum()).backward()
        optimizer.step()
        schedule.step()
    return model


# 5. Compare with the same network without its memory, on other episodes. Each starts from the
# same checkpoint, so that neither inherits the other's priorities.
test = play(presets.slices(2000, LENGTH, burn_in=BURN_IN, ends="pad", seed=1), 200, seed=1)
batch, start = test.sample(1000), buffer.state_dict()
for name, remembers in [("without memory", False), ("with memory", True)]:
    buffer.load_state_dict(start)
    errors = train(WorldModel(remembers))(batch)[:, BURN_IN:]
    print(f"Error {name}: {errors[batch.mask[:, BURN_IN:]].mean():.4f}")
