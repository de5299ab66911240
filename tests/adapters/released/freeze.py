"""Wrote the files in the folder named after a release, run in a checkout of it. Not run again.

The files beside this one are 4ca79cc's, which stored the first three.
"""

import pickle
import sys
from pathlib import Path

import torch

from rlblocks import presets
from tests.adapters import test_sb3, test_tianshou, test_torchrl

HERE = Path(sys.argv[1])

replay = test_tianshou.filled(presets.prioritized(40, n_step=3, gamma=0.9, seed=0), steps=14)
replay.sample(4)
(HERE / "tianshou.pkl").write_bytes(pickle.dumps(replay))

first, *_ = test_torchrl.collected()
replay = test_torchrl.filled(presets.reservoir(100, n_step=3, gamma=0.9, seed=0), [first])
(HERE / "torchrl.pkl").write_bytes(pickle.dumps(replay))
torch.save(replay.state_dict(), HERE / "torchrl.pt")

steps = first.clone()
for part in steps, steps["next"]:
    part["agents"] = {"view": part.pop("observation")}
steps["agents", "action"], steps["next", "agents", "reward"] = (
    steps.pop("action"),
    steps["next", "reward"],
)
replay = test_torchrl.filled(presets.fifo(40, seed=0), [steps])
(HERE / "torchrl_groups.pkl").write_bytes(pickle.dumps(replay))

model = test_sb3.make(options={"n_steps": 3, "gamma": 0.99}, buffer_size=40).learn(16)
model.save_replay_buffer(HERE / "sb3.pkl")

options = {"n_steps": 3, "gamma": 0.5}
test_sb3.make(options=options, gamma=0.5).save(HERE / "sb3_dqn")
test_sb3.make(test_sb3.PrioritizedDQN, n_steps=3, gamma=0.5).save(HERE / "sb3_prioritized_dqn")
