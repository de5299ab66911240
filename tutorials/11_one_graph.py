"""Training on a GPU: act, step 256 environments, store, sample and learn, all in compiled graphs.

Nothing in the loop waits for the device. Without a GPU the same step runs uncompiled on the CPU,
unless --compile names a compiler.
"""

import argparse
import copy

import torch
from torch import nn

from rlblocks import presets

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only check that everything runs")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--compile", help="a back end of torch.compile; on a GPU, inductor by default")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
ENVS, TIME_LIMIT, steps = 256, 40, 200 if args.quick else 1000
torch.manual_seed(args.seed)
torch.set_num_threads(1)


# 1. A batched environment: steer a point to the origin. Its state is changed in place, and it
# resets with `where`, so that no shape depends on a value. As buffers of a module, its tensors keep
# their addresses for a CUDA graph.
class Homing(nn.Module):
    def __init__(self):
        super().__init__()
        self.place = nn.Buffer(torch.rand(ENVS, 2) * 2 - 1)
        self.time = nn.Buffer(torch.zeros(ENVS))
        self.moves = nn.Buffer(torch.tensor([[0.1, 0], [-0.1, 0], [0, 0.1], [0, -0.1]]))
        self.streams = nn.Buffer(torch.arange(ENVS))

    def forward(self, action):
        obs, time = self.place.clone(), self.time + 1
        next_obs = (obs + self.moves[action]).clamp(-1, 1)
        terminated, truncated = next_obs.abs().amax(1) < 0.15, time >= TIME_LIMIT
        ended = terminated | truncated
        self.place.copy_(torch.where(ended[:, None], torch.rand_like(obs) * 2 - 1, next_obs))
        self.time.copy_(torch.where(ended, 0, time))
        rows = {"obs": obs, "action": action, "reward": terminated.float(), "next_obs": next_obs}
        return rows | {"terminated": terminated, "truncated": truncated}


envs = Homing().to(device)
model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
target_model = copy.deepcopy(model)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, fused=True)

# 2. Rows, priorities and random numbers stay on the device.
buffer = presets.prioritized(100_000, gamma=0.9, n_step=3, device=device, seed=args.seed)


# 3. Every call of the buffer is inside the step: prioritized DQN with 3-step returns.
@torch.no_grad()
def collect():
    greedy = model(envs.place).argmax(1)
    explores = torch.rand(ENVS, device=device) < 0.2
    rows = envs(torch.where(explores, torch.randint_like(greedy, 4), greedy))
    buffer.extend(rows, envs.streams)
    return rows["reward"].sum()


def step():
    arrivals, batch = collect(), buffer.sample(256)
    with torch.no_grad():
        target = batch.reward + batch.discount * target_model(batch.next_obs).amax(1)
    error = model(batch.obs).gather(1, batch.action[:, None])[:, 0] - target
    buffer.update_items(batch.ids, {"surprise": error.detach().abs()})
    return (batch.weights * error.square()).mean(), arrivals


# 4. Run it once before compiling: that fixes the fields and builds the indexes.
for _ in range(3):
    collect()
step()
if args.compile or device == "cuda":
    how = {"backend": args.compile} if args.compile else {"mode": "reduce-overhead"}
    step = torch.compile(step, fullgraph=True, **how)

arrived = torch.zeros((), device=device)
for number in range(1, steps + 1):
    optimizer.zero_grad()
    loss, arrivals = step()
    loss.backward()
    optimizer.step()
    arrived += arrivals
    # 5. `beta` reaches the graph. A graph cannot raise, so ask about bad values, without a wait.
    buffer.sampler.beta = 0.4 + 0.6 * number / steps
    buffer.check(wait=False)
    if number % 10 == 0:
        target_model.load_state_dict(model.state_dict())
    if number % 20 == 0:  # printing waits
        print(f"step {number:>4}: {arrived / 20:.1f} arrivals a step")
        arrived.zero_()
buffer.check()
