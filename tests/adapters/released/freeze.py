"""Wrote the files beside it, run with version 0.1 of rlblocks on the path. Do not run it again."""

import pickle
from pathlib import Path

import torch

from rlblocks import presets
from tests.adapters import test_tianshou, test_torchrl

HERE = Path(__file__).parent

replay = test_tianshou.filled(presets.prioritized(40, n_step=3, gamma=0.9, seed=0), steps=14)
replay.sample(4)
(HERE / "tianshou.pkl").write_bytes(pickle.dumps(replay))

first, *_ = test_torchrl.collected()
replay = test_torchrl.filled(presets.reservoir(100, n_step=3, gamma=0.9, seed=0), [first])
(HERE / "torchrl.pkl").write_bytes(pickle.dumps(replay))
torch.save(replay.state_dict(), HERE / "torchrl.pt")
