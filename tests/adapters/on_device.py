"""Run by test_gymnasium in a process of its own, which the simulated device needs."""

import torch

from rlblocks import presets
from rlblocks.adapters.gymnasium import Recorder
from tests.simulated_device import DEVICE, no_waits


class Counters:
    """Three environments that count to 2, 3 and 4."""

    num_envs = 3

    def __init__(self, mode):
        self.mode = mode
        self.limits = torch.tensor([2.0, 3.0, 4.0]).to(DEVICE)

    def reset(self, seed, options):
        self.count = self.limits * 0
        return self.count, {}

    def step(self, action):
        reached = torch.where(self.count == self.limits, 0, self.count + 1)
        done = reached == self.limits
        self.count = torch.where(done, 0, reached) if self.mode == "SameStep" else reached
        return self.count, action + 1, done, done & ~done, {"final_obs": reached}


for mode, rows_kept in ("NextStep", 8 + 9 + 10), ("SameStep", 36):
    buffer = presets.fifo(100, n_step=2, gamma=0.9, device=DEVICE)
    env, action = Recorder(Counters(mode), buffer, autoreset_mode=mode), torch.zeros(3).to(DEVICE)
    env.reset()
    with no_waits():
        for _ in range(12):
            env.step(action)
    rows = buffer.contents().to("cpu")
    assert (rows["next_obs"] - rows["obs"]).tolist() == [1] * rows_kept, mode
