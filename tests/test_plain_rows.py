"""The C++ reads the caller's arrays and numbers where they lie. Whatever comes in, the outcome must
be that of the torch back end, which converts them first."""

import enum
import pickle
import warnings

import numpy as np
import pytest
import torch

import rlblocks as rl
from rlblocks import presets
from tests.checkpoints.raw import assert_same

BACKENDS = "torch", "native"
DTYPES = "bool uint8 int8 int16 int32 int64 uint64 float16 float32 float64 complex64 complex128"


class Move(enum.IntEnum):
    LEFT = 3


class Odd(np.ndarray):
    pass


NUMBERS = [True, False, 0, 7, -1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 10**30, Move.LEFT]
NUMBERS += [0.1, -0.0, 3.4e38, 3.5e38, float("inf"), float("nan"), 1j, None, "1", [1], np.array(1)]
NUMBERS += [np.float64(0.1), np.float64(1e300), np.longlong(5), torch.tensor(1)]
NUMBERS += [np.dtype(dtype).type(1) for dtype in DTYPES.split()]


def forms_of(array):
    """The same values laid out in other ways, and arrays that are nearly alike."""
    locked = array.copy()
    locked.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    yield from (array, locked, unaligned, pickle.loads(pickle.dumps(array)), array.view(Odd))
    yield from (array.astype(array.dtype.newbyteorder()), np.asfortranarray(array), array[::-1])
    yield from (np.repeat(array, 2, -1)[..., ::2], np.broadcast_to(array[:1], array.shape))
    yield from (array.T, array[1:], array[None], array.ravel(), array[:0], array.tolist())
    yield from (np.ma.array(array, mask=array == 1), array.astype(object), torch.tensor(array))
    yield from (array.astype(dtype) for dtype in ("int8", "uint32", "int32", "float64"))


def outcome(buffer, call):
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = call(buffer), [str(each.message) for each in caught]
    except (TypeError, ValueError) as error:
        result = type(error), str(error)
    held = buffer.contents()
    return result, held.fields, held.ids


def assert_alike(buffers, call):
    expected, got = (outcome(buffer, call) for buffer in buffers)
    assert_same(got, expected)
    return isinstance(got[0][0], type)


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_a_number_is_stored_or_refused_as_by_torch(dtype):
    buffers = [rl.Buffer(3, fields={"x": dtype}, backend=backend) for backend in BACKENDS]
    refused = {
        assert_alike(buffers, lambda buffer, value=value: buffer.add({"x": value}))
        for value in [np.zeros((), dtype)] * 2 + NUMBERS
    }
    assert refused == {False, True}


@pytest.mark.parametrize("method", ["add", "extend"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float32"])
def test_an_array_is_stored_or_refused_as_by_torch(dtype, method):
    array = (np.arange(12).reshape(3, 4) % 5).astype(dtype)
    other = np.arange(3, dtype="f")
    buffers = [presets.reservoir(5, backend=backend, seed=0) for backend in BACKENDS]
    calls = [{"x": each, "y": other} for each in (array, *forms_of(array))]
    calls += [{"y": other, "x": array}, {"x": array}, {"x": array, "z": other}]
    calls += [{"x": array, "y": other, "z": other}]
    refused = {
        assert_alike(buffers, lambda buffer, rows=rows: getattr(buffer, method)(rows))
        for rows in calls
    }
    assert refused == {False, True}


def steps(times, streams=1):
    """Episodes of 5. A frame is 300 bytes, which are copied in pieces that overlap."""
    times = np.repeat(times, streams)
    frames = (times[:, None] + np.arange(300)).astype(np.uint8)
    flags = {"terminated": times % 10 == 4, "truncated": times % 10 == 9}
    return {"obs": frames, "reward": times.astype("f"), "next_obs": frames + 1, **flags}


@pytest.mark.parametrize("options", [{}, {"n_step": 3, "gamma": 0.5}, {"frame_stack": 3}])
def test_streams_are_read_or_refused_as_by_torch(options):
    buffers = [presets.fifo(99, backend=backend, max_streams=9, **options) for backend in BACKENDS]
    order = np.array([1, 0, 2])
    choices = [order, order, *forms_of(order), order - 1, order + 1, order + 7, order * 2**61]
    choices += [1, 8, 9, -1, 2**64, True, 1.0, np.int64(2), np.int32(2), None]
    refused = set()
    for time, streams in enumerate(choices):
        rows = steps([time], 3)
        refused.add(assert_alike(buffers, lambda buffer: buffer.extend(rows, streams)))  # noqa: B023
    assert refused == {False, True}


@pytest.mark.parametrize("compress", [[], ["obs", "next_obs"]])
@pytest.mark.parametrize("depth", [1, 2, 4])
@pytest.mark.parametrize("n_step", [1, 3, 6])
def test_both_stacks_hold_the_frames_that_were_added(depth, n_step, compress):
    options = {"frame_stack": depth, "gamma": 1, "n_step": n_step, "compress": compress}
    buffer = presets.fifo(40, backend="native", seed=0, **options)
    for time in range(50):
        buffer.add({name: values[0] for name, values in steps([time]).items()})
    batch = buffer.sample(200)
    times = batch.obs[:, -1, 0].long()[:, None]
    start, back = times // 5 * 5, torch.arange(1 - depth, 1)
    for stack, newest in (batch.obs, times), (batch.next_obs, (times + n_step).minimum(start + 5)):
        expected = (newest + back).maximum(start)[..., None] + torch.arange(300)
        assert torch.equal(stack, expected.byte())
    assert len(times.unique()) > 20


KEEPING = {
    "itself": lambda tensor: tensor,
    "a view": lambda tensor: tensor[:],
    "an array": torch.Tensor.numpy,
    "an alias": torch.Tensor.detach,
    "shared": lambda tensor: tensor.share_memory_().numpy(),
}


@pytest.mark.parametrize("keep", KEEPING)
def test_what_a_block_keeps_never_changes(keep):
    kept = []

    def noting(tensor):
        kept.append((KEEPING[keep](tensor), tensor.tolist()))
        return tensor

    buffer = rl.Buffer(
        50,
        priorities={"p": lambda rows, table: noting(table.highest("p", rows.count))},
        eviction=lambda rows, table: noting(table.ring_slots(rows.count)),
        sampler=lambda count, table: (noting(table.random_slots(count)), None),
        backend="native",
    )
    for time in range(6):
        buffer.extend({"x": np.arange(2)})
        buffer.update_items(buffer.sample(3).ids, {"p": torch.full((3,), 2.0 + time)})
    assert len(kept) == 18 and all(held.tolist() == values for held, values in kept)


def test_a_block_that_reshapes_its_slots_gets_whole_ones_next_time():
    def eviction(rows, table):
        slots = table.ring_slots(rows.count)
        copy = slots.clone()
        slots.unsqueeze_(0)
        return copy

    buffer = rl.Buffer(9, eviction=eviction, backend="native")
    assert [buffer.extend({"x": np.arange(2)}).tolist() for _ in range(3)][-1] == [4, 5]


def test_a_window_that_a_reader_keeps_stays_on_its_rows():
    kept = []

    class Keeper:
        before, after = 1, 0

        def __call__(self, window):
            kept.append((window, window["reward"]))
            return {}

    buffer = rl.Buffer(99, readers=[Keeper()], backend="native", seed=0)
    buffer.extend(steps(np.arange(50)))
    for _ in range(3):
        buffer.sample(8)
    assert all(torch.equal(window["reward"], rewards) for window, rewards in kept[-3:])


def test_rows_that_a_block_reshapes_are_refused():
    def eviction(rows, table):
        given.resize((2, 2) if len(table) > 3 else (4,), refcheck=False)
        return table.ring_slots(rows.count)

    given, buffer = np.arange(4), rl.Buffer(9, eviction=eviction, backend="native")
    buffer.extend({"x": given})
    with pytest.raises(ValueError, match="changed while blocks"):
        buffer.extend({"x": given})
    assert len(buffer) == 4


@pytest.mark.parametrize("capacity", [7, 60])
def test_blocks_see_the_same_fillers_and_steps_get_the_same_ids(capacity):
    def first_pixels(rows, table):
        return rows["obs"][:, 0] * 256.0 + rows["next_obs"][:, 0] + rows["reward"] / 128

    options = {"readers": [rl.FrameStack(2)], "priorities": {"seen": first_pixels}, "seed": 0}
    buffers = [rl.Buffer(capacity, backend=backend, **options) for backend in BACKENDS]
    random, clocks = np.random.default_rng(0), np.zeros(4, int)
    for _ in range(40):
        streams = random.integers(4, size=random.integers(1, 12))
        times = [clocks[k] + np.sum(streams[:at] == k) for at, k in enumerate(streams)]
        clocks += np.bincount(streams, minlength=4)
        given = steps(times), streams
        assert not assert_alike(buffers, lambda buffer, given=given: buffer.extend(*given))
        assert_same(*(buffer.table["seen"].clone() for buffer in buffers))


def test_steps_before_a_burn_ins_episode_are_read_as_by_torch():
    class Unmasked(rl.Slice):
        def __call__(self, window):
            return window.rows()

    readers = [rl.NStep(3, 0.5), Unmasked(2, burn_in=2)]
    buffers = [rl.Buffer(20, readers=readers, join="read", backend=each) for each in BACKENDS]
    expected, got = (b.get(b.extend(steps(np.arange(1, 10)))[:2]).fields for b in buffers)
    assert_same(got, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_true_byte_has_the_same_hash(backend):
    flags = torch.from_numpy(np.array([255, 1, 0], np.uint8).view(bool))
    one, other, false = rl.Buffer(3, backend=backend).table.hashes(flags).tolist()
    assert one == other != false


JOINS_ON_WRITE = {
    "n-step": lambda: [rl.NStep(3, 0.5)],
    "stacks": lambda: [rl.FrameStack(3), rl.NStep(2, 0.5)],
    "returns": lambda: [rl.DiscountedReturn(0.5, 20)],
    "slices": lambda: [rl.Slice(3, burn_in=1, stride=2, ends="pad")],
}


@pytest.mark.parametrize("readers", JOINS_ON_WRITE)
def test_steps_are_joined_on_write_or_refused_as_by_torch(readers):
    priorities = {"p": rl.RandomPriority()}
    options = {"priorities": priorities, "join": "write", "seed": 0}
    buffers = [
        rl.Buffer(
            30,
            readers=JOINS_ON_WRITE[readers](),
            eviction=rl.DropLowest("p"),
            backend=backend,
            **options,
        )
        for backend in BACKENDS
    ]
    random, clocks, refused = np.random.default_rng(0), np.zeros(6, int), set()
    for call in range(80):
        streams = random.integers(2 + call // 20, size=random.integers(1, 7))
        times = [clocks[k] + np.sum(streams[:at] == k) for at, k in enumerate(streams)]
        rows = steps(times) | ({"p": np.full(len(times), 0.9)} if call % 25 == 24 else {})
        rows["reward"][-1] = np.inf if call % 9 == 8 else 1
        given = rows, streams if call % 2 else streams.tolist()
        if len(streams) == 1:
            given = {name: values[0] for name, values in rows.items()}, int(streams[0])
        method = rl.Buffer.add if len(streams) == 1 else rl.Buffer.extend
        refused.add(failed := assert_alike(buffers, lambda buffer: method(buffer, *given)))  # noqa: B023
        clocks += np.bincount(streams, minlength=6) * (not failed)
        if call % 7 == 6:
            assert_alike(buffers, lambda buffer: buffer.end_episode(1))
    assert refused == {False, True} and len(buffers[1]) == 30
