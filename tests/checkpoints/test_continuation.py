"""A loaded buffer goes on exactly as the one that never stopped."""

import copy
import io
import pickle

import pytest
import torch

import rlblocks as rl
from rlblocks import presets
from tests.checkpoints.raw import assert_same
from tests.checkpoints.runs import (
    BACKENDS,
    INDEXED,
    KINDS,
    LAYOUTS,
    Run,
    both_backends,
    build,
    by_slot,
    started,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.ckpt"


def assert_go_on_alike(run, buffer, *others, calls=30, rolled_back=False):
    runs = [copy.deepcopy(run) for _ in others]
    expected = run.play(buffer, calls)
    for twin, other in zip(runs, others, strict=True):
        got = twin.play(other, calls)
        if rolled_back:
            got, expected = (
                by_slot(got, other.table.capacity),
                by_slot(expected, other.table.capacity),
            )
        assert_same(got, expected)


def test_every_preset_is_among_the_kinds():
    assert set(presets.__all__) <= {kind.split()[0] for kind in KINDS}


@both_backends
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_goes_on_from_any_point(path, kind, backend):
    buffer, run = build(kind, backend=backend), Run()
    for calls in (2, 6, 25, 25):  # from before the first row to well past the capacity
        buffer.save(path)
        loaded = build(kind, seed=calls, backend=backend)
        loaded.load(path)
        assert_same(loaded.state_dict(), buffer.state_dict())
        assert_go_on_alike(run, buffer, loaded, calls=calls)
    assert buffer.table.arrived > buffer.capacity * 2


@pytest.mark.parametrize("kind", [*INDEXED[:-1], "reservoir", "hindsight", "scattered on read"])
def test_a_run_with_removals_goes_on_and_is_rolled_back(kind):
    buffer, ahead, run = build(kind), build(kind), Run(removes=True)
    Run(1, removes=True).play(ahead, 20)
    for calls in 2, 20, 7, 7:
        run.play(buffer, calls)
        loaded = build(kind, seed=calls)
        for each in loaded, ahead:
            each.load_state_dict(buffer.state_dict())
        assert_go_on_alike(run, buffer, loaded, ahead, calls=6, rolled_back=True)


@both_backends
@pytest.mark.parametrize("kind", ["fifo", "epochs"])
def test_a_removal_whose_slot_was_used_again_leaves_no_trace(kind, backend):
    buffer, run = started(kind, 15, backend=backend)
    buffer.remove(buffer.contents().ids[:1])
    buffer.extend(*run.steps(40))
    assert_go_on_alike(run, buffer, copy.deepcopy(buffer), calls=10)


@pytest.mark.skipif(len(BACKENDS) < 2, reason="needs the C++ extension")
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_goes_on_across_back_ends(path, kind):
    buffer, run = started(kind, backend="native")
    for backend in ("torch", "native"):
        buffer.save(path)
        loaded = build(kind, seed=1, backend=backend)
        loaded.load(path)
        expected = copy.deepcopy(run).play(buffer, 15)
        got, buffer = run.play(loaded, 15), loaded
        for one, other in zip(got, expected, strict=True):
            if isinstance(one, dict):  # the two round powers differently
                torch.testing.assert_close(one.pop("weights"), other.pop("weights"))
        assert_same(got, expected)


@pytest.mark.parametrize("kind", INDEXED)
def test_state_dict_pickle_and_deepcopy(kind):
    buffer, run = started(kind)
    file = io.BytesIO()
    torch.save({"step": 7, "buffer": buffer.state_dict()}, file)
    loaded = build(kind, seed=1)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["buffer"])
    copies = pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer)
    assert_go_on_alike(run, buffer, loaded, *copies)


@pytest.mark.parametrize("calls", [0, 5])
@pytest.mark.parametrize("kind", INDEXED)
def test_a_buffer_that_has_gone_on_is_rolled_back(kind, calls):
    buffer, run = started(kind, calls)
    state, twin = buffer.state_dict(), copy.deepcopy(buffer)
    kept = copy.deepcopy(state)
    for _ in range(2):  # the state shares memory with neither the saver nor the loader
        copy.deepcopy(run).play(buffer, 25)
        buffer.load_state_dict(state)
    assert_same(state, kept)
    assert_go_on_alike(run, twin, buffer, rolled_back=True)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_cleared_buffer_still_never_reuses_an_id(kind):
    buffer, run = started(kind)
    earlier = buffer.contents().ids
    buffer.clear()
    loaded = build(kind)
    loaded.load_state_dict(buffer.state_dict())
    assert_go_on_alike(run, buffer, loaded)
    assert loaded.contents().ids.min() > earlier.max()


def test_half_an_epoch_is_finished_after_a_load(path):
    buffer, loaded = build("epochs", 50), build("epochs", 50, seed=1)
    buffer.extend({"k": torch.arange(50)})
    batches = buffer.epoch(8)
    first = [next(batches).k for _ in range(3)]
    buffer.save(path)
    loaded.load(path)
    rest = [batch.k for batch in loaded.epoch(8, resume=True)]
    assert_same(rest, [batch.k for batch in batches])
    assert sorted(torch.cat(first + rest).tolist()) == list(range(50))


def test_annealed_settings_are_restored(path):
    buffer, run = started("prioritized")
    buffer.sampler.alpha, buffer.sampler.beta = 0.9, 0.77
    buffer.save(path)
    loaded = build("prioritized")
    loaded.load(path)
    assert (loaded.sampler.alpha, loaded.sampler.beta) == (0.9, 0.77)
    assert_go_on_alike(run, buffer, loaded)


def test_a_network_that_scores_rows_is_restored(path):
    class Critic(torch.nn.Linear):
        def forward(self, rows, table):
            return super().forward(rows["obs"])

    critics = Critic(2, 1), Critic(2, 1)
    buffer, loaded = (rl.Buffer(9, priorities={"value": critic}) for critic in critics)
    buffer.save(path)
    loaded.load(path)
    assert_same(critics[1].state_dict(), critics[0].state_dict())


def walk(start, stop):
    """Steps of one episode, of which the last terminates it if it is 9."""
    obs = torch.arange(start, stop)
    flags = {"terminated": obs == 9, "truncated": obs < 0}
    return {"obs": obs, "next_obs": obs + 1, "reward": torch.ones(len(obs))} | flags


@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
@pytest.mark.parametrize(("cut", "lengths"), [(True, [3, 7]), (False, [10])])
def test_a_load_leaves_the_episode_open_until_it_is_cut(path, preset, cut, lengths):
    buffer, loaded = (preset(50, gamma=1.0, n_step=20, seed=0) for _ in range(2))
    buffer.extend(walk(0, 3))
    buffer.save(path)
    loaded.load(path)
    if cut:
        loaded.end_episode()
    loaded.extend(walk(3, 10))
    batch = loaded.sample(500)
    steps_left = [left for length in lengths for left in range(length, 0, -1)]
    assert set(zip(batch.obs.tolist(), batch.reward.tolist(), strict=True)) == set(
        enumerate(steps_left)
    )


@pytest.mark.parametrize("capacity", [7, 20, 64])
def test_no_slice_of_a_loaded_ring_crosses_the_write_position(path, capacity):
    buffer, loaded = presets.slices(20, 4), presets.slices(capacity, 4, seed=0)
    buffer.extend(walk(100, 133))
    buffer.save(path)
    loaded.load(path)
    obs = loaded.sample(1000).obs
    assert (obs.diff() == 1).all()
    assert set(obs[:, 0].tolist()) == set(range(133 - min(capacity, 20), 130))


def test_only_held_rows_are_stored(path):
    buffer = presets.prioritized(100_000)
    buffer.extend({"frame": torch.ones(10, 1000, dtype=torch.uint8)})
    buffer.save(path)
    file = io.BytesIO()
    torch.save(buffer.state_dict(), file)
    assert path.stat().st_size < 12_000
    assert file.tell() < 20_000


@both_backends
@pytest.mark.parametrize("capacity", [3, 6, 9])
def test_every_dtype_and_shape_comes_back(path, backend, capacity):
    names = "bool uint8 uint16 uint64 int8 float16 bfloat16 float8_e5m2 complex64"
    values = torch.arange(12).view(6, 2) % 5
    rows = {name: values.to(getattr(torch, name)) for name in names.split()}
    rows |= {"none": torch.zeros(6, 0), "wide": torch.rand(6, 300), "nan": torch.zeros(6) / 0}
    buffer, loaded = (presets.fifo(n, backend=backend) for n in (6, capacity))
    buffer.extend(rows)
    buffer.save(path)
    loaded.load(path)
    assert_same(loaded.contents().fields, {name: v[-capacity:] for name, v in rows.items()})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("kind", [kind for kind in INDEXED if kind != "own blocks"])
def test_a_checkpoint_moves_between_devices(path, kind):
    buffer, run = started(kind)
    buffer.save(path)
    on_device, back = build(kind, device="cuda"), build(kind)
    on_device.load(path)
    assert_same(on_device.contents().ids.cpu(), buffer.contents().ids)
    on_device.save(path)
    back.load(path)
    assert_go_on_alike(run, buffer, back, on_device.to("cpu"))
