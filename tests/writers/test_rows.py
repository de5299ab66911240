"""A buffer written through a writer holds what the same calls would have put there directly."""

import collections
import multiprocessing
import pickle
import threading
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten

from rlblocks import Buffer, NStep, Ragged, SurprisePriority, TimeFields, presets
from rlblocks.writers import Writer
from rlblocks.writers.channel import no_fork
from rlblocks.writers.pickling import pickled
from tests.writers.children import Child, Gate, joined_steps, stacked, step, until, walk


def assert_same(buffer, expected):
    (ours, shape), (theirs, same_shape) = (
        tree_flatten(dict(each.contents().fields)) for each in (buffer, expected)
    )
    assert shape == same_shape
    for one, other in zip(ours, theirs, strict=True):
        if torch.is_tensor(one):
            torch.testing.assert_close(one, other, rtol=0, atol=0)
        else:
            assert [(type(x), repr(x)) for x in one] == [(type(x), repr(x)) for x in other]


GAPS = TimeFields(continuous=False)  # or the jumps between calls would cut most episodes


def random_calls(target, seed, first):
    """Adds, extends with and without streams and masks, and cuts, on three streams."""
    random, x = np.random.default_rng(seed), 0
    for _ in range(400):
        kind, count = random.choice(4, p=[0.6, 0.15, 0.2, 0.05]), int(random.choice([1, 3, 40]))
        rows = [step(x := x + 1, bool(random.random() < 0.1)) for _ in range(count)]
        if kind == 0:
            target.add(rows[0], first + int(random.random() < 0.2))
        elif kind == 1:
            target.extend(stacked(rows), first + 2)
        elif kind == 2:
            streams = first + random.integers(3, size=count)
            target.extend(stacked(rows), streams, mask=random.random(count) < 0.7)
        else:
            target.end_episode([first + 1], discard=bool(random.random() < 0.5))


@pytest.mark.parametrize(
    "build",
    [
        lambda: presets.fifo(500, seed=0),
        lambda: presets.prioritized(5000, n_step=3, gamma=0.9, seed=0, time_fields=GAPS),
        lambda: presets.reservoir(300, n_step=2, gamma=0.9, seed=0, time_fields=GAPS),
    ],
)
def test_random_calls_leave_the_same_rows_as_in_one_process(build, monkeypatch):
    monkeypatch.setattr("rlblocks.writers.sender._PART_BYTES", 1000)  # so the rings go round
    buffer, expected = build(), build()
    Child(random_calls, buffer.writer(stream=5), 0, 0).result()
    random_calls(expected, 0, 5)
    expected.end_episode()  # as the child's exit does
    assert_same(buffer, expected)


def test_children_that_write_at_once_keep_their_episodes_apart():
    buffer = presets.fifo(10_000, n_step=3, gamma=1.0)
    children = [Child(walk, buffer.writer(stream=i), 1000 * i, 1000 * i + 500) for i in range(4)]
    for child in children:
        child.result()
    batch = buffer.sample(40_000)
    x = batch.obs[:, 0].long()
    assert set(x.tolist()) == {1000 * i + t for i in range(4) for t in range(500)}
    joined = (500 - x % 1000).clamp(max=3)
    assert torch.equal(batch.reward.long(), joined)
    assert torch.equal(batch.next_obs[:, 0].long(), x + joined)


def test_each_task_of_a_spawned_worker_has_its_own_episode():
    buffer = presets.fifo(100, n_step=3, gamma=1.0)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for start in (0, 3):
            pool.apply(walk, (buffer.writer(stream=2), start, start + 3))
            assert len(buffer) == start + 3
    until(lambda: buffer.can_sample(6))
    assert joined_steps(buffer) == {0: 3, 1: 2, 2: 1, 3: 3, 4: 2, 5: 1}


def add_completions(target):
    for n in range(1, 30):
        target.extend({"tokens": [np.arange(n), [], torch.arange(99)[: n % 4]]}, mask=[1, n % 2, 1])
        target.extend({"tokens": np.full((2, 3), n), "tokens_length": [n % 4, 1]})
        target.extend({"tokens": np.full((2, 3), n)})


def test_a_child_adds_rows_of_any_length():
    buffer, expected = (Buffer(150, fields={"tokens": Ragged(torch.int32)}) for _ in range(2))
    Child(add_completions, buffer.writer()).result()
    add_completions(expected)
    assert_same(buffer, expected)


Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    ("fields", "value"),
    [
        (None, lambda i: i),
        (None, lambda i: np.float16(i)),
        (None, lambda i: np.array(i)),
        (None, lambda i: np.arange(12.0).reshape(3, 4).T[::-1] + i),
        (None, lambda i: np.array([i], ">i4")),
        (None, lambda i: np.zeros((0, 3))),
        (None, lambda i: [i, i]),
        (None, lambda i: 0.5 if i % 2 == 0 else i),
        (None, lambda i: {"a": {"b": torch.tensor([i])}, "c": i > 2}),
        (None, lambda i: (np.ones(2) * i, np.ones(3))),
        (None, lambda i: torch.tensor([1.0], requires_grad=True) * i),
        (None, lambda i: torch.full((3, 2), i / 3, dtype=torch.bfloat16).T),
        (None, lambda i: torch.tensor([1j * i]).conj()),
        (None, lambda i: torch.nn.Parameter(torch.tensor(i / 2))),
        ({"x": object}, lambda i: "word" * i),
        ({"x": object}, lambda i: i),
        ({"x": object}, lambda i: 2**70 + i),
        ({"x": object}, lambda i: np.int8(i)),
        ({"x": object}, lambda i: {"a": i}),
        ({"x": object}, lambda i: Pair(i, i)),
        ({"x": object}, lambda i: np.arange(i)),
        ({"x": object}, lambda i: torch.tensor([i])),
        ({"x": Ragged(torch.int32)}, lambda i: [i] * (i % 3)),
        ({"x": Ragged(torch.int32)}, lambda i: np.arange(i // 2 % 4)),
        ({"x": Ragged(torch.float32, fill=-1)}, lambda i: torch.ones(9, 2)[: i // 4] * i),
    ],
)
def test_values_of_every_kind_arrive_as_they_were_given(fields, value):
    gate = Gate()
    buffer, expected = (
        Buffer(20, fields=fields, priorities={"p": each}) for each in (gate, Gate())
    )
    writer = buffer.writer()
    for i in range(12):
        writer.add({"x": value(i)})
        expected.add({"x": value(i)})
        if i == 8:
            gate.open.clear()  # so that the last calls wait together
    gate.open.set()
    writer.flush()
    assert_same(buffer, expected)


def test_a_batch_can_be_sent_and_a_view_goes_without_its_storage():
    source, buffer = presets.fifo(5), presets.fifo(5)
    source.extend({"x": torch.arange(5, dtype=torch.bfloat16)})
    with buffer.writer() as writer:
        writer.extend(source.contents())
    assert_same(buffer, source)

    assert len(pickled(torch.zeros(10**6, dtype=torch.bfloat16)[:2])) < 1000


@pytest.mark.parametrize("as_given", [np.asarray, list])
def test_arrays_may_be_reused_at_once_and_calls_may_exceed_the_queue(as_given):
    buffer, frames = presets.fifo(100), np.zeros((30, 300_000), np.uint8)
    with buffer.writer() as writer:
        for count in (1, 30, 2, 30, 30):
            frames += 1
            writer.extend({"x": as_given(frames[:count])})
    held = buffer.contents().x
    assert held.amin(1).tolist() == [1] + [2] * 30 + [3] * 2 + [4] * 30 + [5] * 30
    assert torch.equal(held.amin(1), held.amax(1))


def test_objects_that_are_stored_without_a_copy_are_not_overwritten_by_later_rows(monkeypatch):
    monkeypatch.setattr("rlblocks.writers.sender._PART_BYTES", 100)
    buffer = Buffer(200, fields={"x": object}, copy_objects=False)
    with buffer.writer() as writer:
        for i in range(200):
            writer.add({"x": np.full(4, i)})
    assert [x.tolist() for x in buffer.contents().x] == [[i] * 4 for i in range(200)]


def test_plain_rows_go_on_using_shared_memory_after_a_refusal(monkeypatch):
    """The writer falls back to pickles if the buffer keeps a view, which is right but slow."""
    buffer = presets.prioritized(100, n_step=2, gamma=0.9)
    writer = buffer.writer()
    writer.add(step(0) | {"surprise": 1.0})
    monkeypatch.setattr("rlblocks.writers.sender.pickled", None)
    with pytest.raises(ValueError, match="surprise"), writer:
        for priority in (1.0, np.nan, 1.0):
            writer.add(step(1) | {"surprise": priority})
    with writer:
        writer.add(step(2) | {"surprise": 1.0})


def test_any_object_with_extend_and_end_episode_can_be_written_to():
    class Log:
        declared_fields = MappingProxyType({"x": np.int8})

        def __init__(self):
            self.calls = []

        def extend(self, rows, streams):
            self.calls.append((np.asarray(rows["x"]), streams))

        def end_episode(self, streams):
            self.calls.append((None, streams))

    def write(writer):
        assert pickle.loads(pickle.dumps(writer)).declared_fields == {"x": np.int8}
        writer.add({"x": 1})
        writer.extend({"x": np.array([2, 3])}, 1)
        writer.end_episode()

    log = Log()
    Child(write, Writer(log, 4)).result()
    calls = [(None if x is None else x.tolist(), streams) for x, streams in log.calls]
    taken = [(None, 4), ([1], 4), (None, 5), ([2, 3], 5)]  # a stream is cut when it is taken
    assert calls == [*taken, (None, [4, 5]), (None, 4), (None, 5)]
    with pytest.raises(TypeError, match="a buffer with end_episode"):
        Writer([])


def test_threads_may_share_a_writer_and_a_buffer_with_writers_can_be_pickled():
    buffer = presets.fifo(2000)
    writer = pickle.loads(pickle.dumps(buffer.writer()))
    threads = [
        threading.Thread(target=walk, args=(writer, 500 * i, 500 * i + 500)) for i in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    twin = pickle.loads(pickle.dumps(buffer))
    assert sorted(twin.contents().obs[:, 0].tolist()) == list(range(2000))


def test_a_recorder_writes_a_vector_environment_from_the_writers_stream_on():
    gym = pytest.importorskip("gymnasium")
    from rlblocks.adapters.gymnasium import Recorder

    def collect(target, **options):
        env = Recorder(gym.make_vec("CartPole-v1", 3, "sync"), target, **options)
        env.reset(seed=0)
        for _ in range(40):
            env.step(np.ones(3, np.int64))

    buffer, expected = (presets.reservoir(500, n_step=3, gamma=0.9, seed=0) for _ in range(2))
    Child(collect, buffer.writer(stream=3)).result()
    collect(expected, first_stream=3)
    expected.end_episode()
    assert_same(buffer, expected)


def test_adapters_see_through_a_writer_what_they_would_refuse():
    gym = pytest.importorskip("gymnasium")
    from rlblocks.adapters.gymnasium import Recorder
    from rlblocks.adapters.offline import fill_from_dataset

    small, stacking = presets.fifo(8), presets.fifo(8, frame_stack=2)
    writers = pickle.loads(pickle.dumps([small.writer(), stacking.writer()]))
    with pytest.raises(ValueError, match="allow_overflow"):
        fill_from_dataset(writers[0], stacked([step(x) | {"action": 0} for x in range(9)]))
    with pytest.raises(ValueError, match="newest_frame"):
        Recorder(gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2), writers[1])


# Refusals


def test_wrong_fields_raise_in_the_call_that_gave_them():
    def write(writer):
        writer.add(step(0))
        for _ in range(10):  # more than there are rings
            with pytest.raises(ValueError, match="'obs' must have shape"):
                writer.add(step(1) | {"obs": np.zeros(3, np.float32)})
        with pytest.raises(TypeError, match="can be pickled"):
            writer.add(step(1) | {"obs": lambda: 0})
        walk(writer, 5, 7)

    buffer = presets.fifo(10, n_step=3, gamma=1.0)
    Child(write, buffer.writer()).result()
    batch = buffer.sample(100)
    assert set(zip(batch.obs[:, 0].tolist(), batch.reward.tolist(), strict=True)) == {
        (0, 1),
        (5, 2),
        (6, 1),
    }


def test_a_bad_value_among_queued_rows_is_refused_alone_and_only_for_its_writer():
    gate = Gate()
    buffer = Buffer(
        100, readers=[NStep(3, 1.0)], priorities={"surprise": SurprisePriority(), "p": gate}
    )
    writer, other = buffer.writer(0), buffer.writer(1)
    for x in range(9):
        writer.add(step(x) | {"surprise": np.nan if x in (3, 6) else 1.0})
        gate.open.clear()
    gate.open.set()
    walk(other, 20, 21)
    with pytest.raises(ValueError, match=r"(?s)surprise.*refused, and 1 more"):
        writer.flush()
    with writer, other:
        writer.end_episode()
        other.end_episode()
    batch = buffer.sample(500)
    joined = dict(zip(batch.obs[:, 0].tolist(), batch.reward.tolist(), strict=True))
    assert joined == {0: 3, 1: 2, 2: 1, 4: 2, 5: 1, 7: 2, 8: 1, 20: 1}


def test_a_writer_that_never_flushes_hears_of_a_refusal():
    buffer = presets.prioritized(10)
    writer = buffer.writer()
    with pytest.raises(ValueError, match="surprise"):
        for x in range(2000):
            writer.add({"x": x, "surprise": np.nan if x == 1 else 1.0})


def test_rows_are_not_added_twice_when_a_refresh_raises_after_them():
    gate, scored = Gate(), set()

    def fails_when_asked_again(rows, table):
        gate(rows, table)
        again = [x > 0 and x in scored for x in rows["x"].tolist()]
        scored.update(rows["x"].tolist())
        return torch.where(torch.tensor(again), torch.nan, 1.0)

    buffer = Buffer(20, priorities={"p": fails_when_asked_again}, refresh={"p": 20})
    with pytest.raises(ValueError, match="the rows were added"), buffer.writer() as writer:
        for x in range(6):
            writer.add({"x": x})
            gate.open.clear()
        gate.open.set()
    assert buffer.contents().x.tolist() == list(range(6))


def test_an_error_that_cannot_be_pickled_arrives_as_its_nearest_built_in_kind():
    class Local(KeyError):
        pass

    def refuse(rows, table):
        raise Local("no" * 100_000)

    buffer = Buffer(4, priorities={"p": refuse})
    with pytest.raises(KeyError, match="Local: 'nono"):
        buffer.writer().add({"x": 0})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: w(-1), ValueError, "stream must be"),
        (lambda w: w(0.5), TypeError, "stream must be"),
        (lambda w: w(5000).add({"x": 0}), ValueError, "max_streams"),
        (lambda w: w(3).add({"x": 0}, -1), ValueError, "not be negative"),
        (lambda w: w().add({"x": 0}, [0]), ValueError, "one int"),
        (lambda w: w().add([0]), TypeError, "mapping"),
        (lambda w: w().add({}), ValueError, "at least one field"),
        (lambda w: w().add({0: 0}), TypeError, "strings"),
        (lambda w: w().extend({"x": np.ones(2)}, [0.5, 1]), TypeError, "integers"),
        (lambda w: w().extend({"x": np.ones(2)}, [0]), ValueError, "streams must be"),
        (lambda w: w().extend({"x": np.ones(2)}, mask=np.ones(3, bool)), ValueError, "mask"),
        (lambda w: w().extend({"x": np.ones(2), "y": np.ones(3)}), ValueError, "number of"),
    ],
)
def test_bad_calls_are_refused_and_change_nothing(call, error, message):
    buffer, writers = presets.fifo(10), []

    def writer(*stream):
        writers.append(buffer.writer(*stream))
        return writers[-1]

    with pytest.raises(error, match=message):
        call(writer)
        writers[-1].flush()
    assert len(buffer) == 0


@pytest.mark.skipif(not hasattr(threading.Thread, "_set_ident"), reason="hooks a private method")
def test_a_servers_new_thread_may_close_an_old_writer_as_it_starts(monkeypatch):
    """The garbage collector can do that, while `writer()` waits for the thread."""
    free, set_ident = [], threading.Thread._set_ident

    def first_take_the_lock(thread):
        free.append(no_fork.acquire(timeout=5) and not no_fork.release())
        set_ident(thread)

    monkeypatch.setattr(threading.Thread, "_set_ident", first_take_the_lock)
    presets.fifo(4).writer()
    assert free and all(free)
