"""Files of every format version still load, and mean what they meant.

The files in `version_N/` never change. To write the folder of a new version:

    python -m tests.checkpoints.test_versions
"""

from functools import partial
from pathlib import Path

import pytest
import torch

from rlblocks import Ragged, presets
from rlblocks.checkpoint.file import FORMAT_VERSION
from tests.checkpoints.raw import assert_same
from tests.checkpoints.runs import both_backends, held

N_STEP = {"gamma": 0.5, "n_step": 2}
LAYOUTS = {
    "plain_rows": partial(presets.prioritized, fields={"note": object}),
    "linked_steps": partial(presets.slices, length=3, ends="avoid"),
    "shared_frames": partial(presets.fifo, frame_stack=2, **N_STEP),
    "staged_rows": partial(presets.reward, frame_stack=2, **N_STEP),
    "segments": partial(presets.reservoir_slices, length=2, ends="avoid"),
    "images": partial(presets.fifo, **N_STEP),
    "ragged_rows": partial(presets.reward, fields={"tokens": Ragged(torch.int32)}, **N_STEP),
}
KEPT = [
    (version, layout)
    for version in range(1, FORMAT_VERSION + 1)
    for layout in LAYOUTS
    if version >= 3 or layout != "ragged_rows"
]


def feed(buffer, layout, start, stop):
    """Two streams in turn, with episodes of six steps."""
    k = torch.arange(start, stop)
    rows = {"obs": k, "next_obs": k + 2, "reward": k * 7 % 11}
    rows |= {"terminated": k % 12 == 10, "truncated": k % 12 == 11}
    if layout == "plain_rows":
        rows |= {"note": [f"step {i}" for i in k], "surprise": k % 3 + 1}
    if layout == "images":
        rows |= {n: rows[n].byte().view(-1, 1, 1).repeat(1, 24, 24) for n in ("obs", "next_obs")}
    if layout == "ragged_rows":
        rows["tokens"] = [[i] * (i % 4) for i in k.tolist()]
    buffer.extend(rows, streams=k % 2)
    return buffer


def as_saved(layout):
    return feed(LAYOUTS[layout](16, seed=0), layout, 0, 31)


def path(version, layout):
    return Path(__file__).parent / f"version_{version}" / f"{layout}.ckpt"


def drawable(buffer):
    batch = buffer.sample(500)
    parts = [batch[name].reshape(500, -1) for name in ("obs", "next_obs", "reward", "truncated")]
    return set(map(tuple, torch.cat(parts, 1).tolist()))


@both_backends
@pytest.mark.parametrize(("version", "layout"), KEPT)
def test_a_kept_file_loads_and_its_episodes_go_on(version, layout, backend):
    loaded, expected = LAYOUTS[layout](16, backend=backend), as_saved(layout)
    loaded.load(path(version, layout))
    for start in (31, 34):
        assert_same(held(loaded), held(expected))
        assert drawable(loaded) == drawable(expected)
        for buffer in (loaded, expected):
            buffer.end_episode(0)
            feed(buffer, layout, start, start + 3)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_kept_files_images_are_stored_once(version):
    loaded = LAYOUTS["images"](16)
    loaded.load(path(version, "images"))
    assert loaded.nbytes == pytest.approx(as_saved("images").nbytes, abs=24**2)


@pytest.mark.parametrize("capacity", [16, 40])
@pytest.mark.parametrize("layout", ["linked_steps", "shared_frames"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_kept_files_steps_keep_their_streams(version, layout, capacity):
    loaded = LAYOUTS[layout](capacity)
    loaded.load(path(version, layout))
    for _ in range(2):
        rollout, held = loaded.rollout(), sorted(loaded.contents().obs.tolist())
        for stream in (0, 1):
            expected = [k for k in held if k % 2 == stream]
            assert rollout.obs[rollout.mask[:, stream], stream].tolist() == expected
        feed(loaded, layout, held[-1] + 1, held[-1] + 9)


def as_format_2(state, streams):
    """Which kept no episode's stream."""
    state["marks"].pop("episodes")
    state["streams"]["steps"] = torch.zeros(streams, dtype=torch.int64)
    return state | {"version": 2}


@pytest.mark.parametrize("ends", ["avoid", "cross"])
@pytest.mark.parametrize("seed", range(5))
def test_streams_in_lock_step_are_told_apart_in_format_2(seed, ends):
    saved, loaded = (presets.slices(150, 2, ends=ends) for _ in range(2))
    flags = torch.rand(200, generator=torch.Generator().manual_seed(seed)) < 0.3
    k = torch.arange(200)
    saved.extend({"obs": k, "next_obs": k + 5, "terminated": flags, "truncated": k < 0}, k % 5)
    loaded.load_state_dict(as_format_2(saved.state_dict(), 5))
    assert loaded.rollout().obs.equal(k[50:].view(30, 5))


if __name__ == "__main__":
    path(FORMAT_VERSION, "").parent.mkdir()
    for layout in LAYOUTS:
        as_saved(layout).save(path(FORMAT_VERSION, layout))
