import itertools
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from rlblocks import Batch, presets
from rlblocks.adapters.dataset import ReplayDataset


def filled():
    buffer = presets.prioritized(20, alpha=1.0, seed=0)
    buffer.extend({"x": torch.arange(10), "nested": {"y": torch.ones(10, 2)}})
    return buffer


def test_a_loader_yields_what_the_buffer_samples():
    loader = DataLoader(ReplayDataset(filled(), 4, batches=3), batch_size=None)
    twin = filled()
    batches = [*loader, *loader]
    assert (len(loader), len(batches)) == (3, 6)
    for batch in batches:
        expected = twin.sample(4)
        assert isinstance(batch, Batch)
        assert torch.equal(batch["x"], expected["x"])
        assert torch.equal(batch.ids, expected.ids)


def test_each_batch_sees_the_latest_priorities():
    buffer = filled()
    batches = iter(DataLoader(ReplayDataset(buffer, 32), batch_size=None))
    assert len(next(batches)["x"].unique()) > 1
    rows = buffer.contents()
    buffer.update_items(rows.ids, {"surprise": (rows["x"] == 3) * 1e9})
    for batch in itertools.islice(batches, 3):
        assert batch["x"].tolist() == [3] * 32


def test_a_batch_is_a_pytree():
    batch = filled().sample(4)
    half = tree_map(lambda leaf: leaf[:2], batch)
    assert isinstance(half, Batch)
    assert (half["nested"]["y"].shape, half.weights.shape) == ((2, 2), (2,))
    assert torch.equal(half.ids, batch.ids[:2])


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="num_workers=0"):
        list(
            DataLoader(
                ReplayDataset(filled(), 4, batches=1),
                batch_size=None,
                num_workers=1,
                multiprocessing_context="fork",
            )
        )
    with pytest.raises(ValueError, match="at least 0"):
        ReplayDataset(filled(), 4, batches=-1)
    with pytest.raises(TypeError, match="no end"):
        len(ReplayDataset(filled(), 4))


WITHOUT_EXTRAS = """
import importlib, sys
for name in ("gymnasium", "stable_baselines3", "tensordict", "torchrl", "tianshou", "minari"):
    sys.modules[name] = None  # Importing it now fails, as if it were not installed.
from rlblocks.adapters import dataset, gymnasium, offline
for call in (
    lambda: importlib.import_module("rlblocks.adapters.sb3"),
    lambda: importlib.import_module("rlblocks.adapters.torchrl"),
    lambda: importlib.import_module("rlblocks.adapters.tianshou"),
    lambda: offline.fill_from_minari(None, "walk-v0"),
):
    try:
        call()
    except ImportError as error:
        print(error)
"""


def test_a_missing_library_names_its_extra():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True)
    extras = ["sb3", "torchrl", "tianshou", "minari"]
    for line, extra in zip(output.splitlines(), extras, strict=True):
        assert f'".[{extra}]"' in line


def test_a_loader_pins_every_tensor(monkeypatch):
    """Pinning needs an accelerator, so a copy stands in for it."""
    pinned = []
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda x: pinned.append(x.clone()) or pinned[-1]
    )
    batch = pin_memory(filled().sample(4))  # What a DataLoader calls.
    assert isinstance(batch, Batch) and len(pinned) == 4
    assert {id(leaf) for leaf in tree_leaves(batch)} == set(map(id, pinned))
