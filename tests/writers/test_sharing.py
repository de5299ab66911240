"""No episode holds the steps of two sources.

Each source here goes on where the last one stopped, so the observations give nothing away.
"""

import copy

import numpy as np
import pytest

from rlblocks import presets
from tests.writers.children import FORK, Child, joined_steps, stacked, step, until, walk


@pytest.fixture(params=[presets.fifo, presets.reservoir], ids=["on read", "on write"])
def build(request):
    return lambda: request.param(1000, n_step=3, gamma=1.0)


def episodes(*spans):
    return {x: min(stop - x, 3) for start, stop in spans for x in range(start, stop)}


@pytest.mark.parametrize("copied", [False, True], ids=["two handles", "one handle"])
def test_two_collectors_with_default_streams_keep_their_episodes_whole(build, copied):
    buffer, turns = build(), [FORK.Semaphore(1), FORK.Semaphore(0)]
    first = buffer.writer()

    def take_turns(writer, me):
        for x in range(100 * me, 100 * me + 6):
            turns[me].acquire()
            walk(writer, x, x + 1)
            turns[1 - me].release()

    second = first if copied else buffer.writer()
    for child in [Child(take_turns, first, 0), Child(take_turns, second, 1)]:
        child.result()
    assert joined_steps(buffer) == episodes((0, 6), (100, 106))


def test_the_owner_and_a_writer_with_default_streams_keep_their_episodes_whole(build):
    buffer = build()
    buffer.add(step(0))
    writer = buffer.writer()
    for x in range(1, 6):
        walk(writer, 100 + x, 101 + x)
        buffer.add(step(x))
    buffer.end_episode()
    assert joined_steps(buffer) == episodes((0, 6), (101, 106))


def test_writers_of_several_environments_each_take_as_many_free_streams(build):
    buffer = build()
    writers = [buffer.writer(), buffer.writer()]
    for t in range(5):
        for k, writer in enumerate(writers):
            streams = np.roll([7, 0, 9000], t)
            with writer:
                writer.extend(
                    stacked([step(100 * k + 10 * (n % 11) + t) for n in streams]), streams
                )
        if t == 2:
            writers[0].end_episode(7)
    buffer.end_episode()
    whole = [(start, start + 5) for start in (0, 20, 100, 120, 170)]
    assert joined_steps(buffer) == episodes(*whole, (70, 73), (73, 75))


def test_a_writer_makes_way_for_one_that_names_its_stream(build):
    buffer = build()
    free, named = buffer.writer(), buffer.writer(stream=1)
    walk(free, 0, 2)
    for x in range(2, 6):
        walk(named, x, x + 1)
        walk(free, 100 + x, 101 + x)
    buffer.end_episode()
    assert joined_steps(buffer) == episodes((0, 2), (2, 6), (102, 106))


def test_of_two_writers_that_name_one_stream_the_earlier_is_refused(build):
    buffer = build()
    earlier, later = buffer.writer(stream=3), buffer.writer(stream=3)
    walk(earlier, 0, 2)
    walk(later, 2, 4)
    with pytest.raises(ValueError, match=r"stream 3 is also being written.*without stream="):
        walk(earlier, 4, 5)
    with earlier:
        earlier.end_episode(0)  # which is not its own any more
    walk(later, 4, 7)
    buffer.end_episode()
    assert joined_steps(buffer) == episodes((0, 2), (2, 7))


def test_a_writer_makes_way_for_the_owners_vector_of_environments(build):
    buffer = build()
    writer = buffer.writer()
    walk(writer, 8, 10)
    for t in range(5):
        buffer.extend(stacked([step(10 * n + t) for n in range(3)]), np.arange(3))
        walk(writer, 100 + t, 101 + t)
    buffer.end_episode()
    assert joined_steps(buffer) == episodes((8, 10), (0, 5), (10, 15), (20, 25), (100, 105))


def test_a_writer_that_names_the_owners_stream_is_refused(build):
    buffer = build()
    writer = buffer.writer(stream=0)
    walk(writer, 0, 2)
    buffer.add(step(2))
    with pytest.raises(ValueError, match="stream 0 is also being written"):
        walk(writer, 3, 4)
    buffer.add(step(3))
    buffer.end_episode()
    assert joined_steps(buffer) == episodes((0, 2), (2, 4))


def test_the_owner_does_not_go_on_with_the_episode_of_a_writer_that_has_gone(build):
    buffer = build()
    Child(walk, buffer.writer(stream=0), 0, 2).result()
    buffer.extend(stacked([step(2), step(3)]))
    buffer.end_episode()
    assert joined_steps(buffer) == episodes((0, 2), (2, 4))


@pytest.mark.parametrize("stream", [None, 0, 4])
@pytest.mark.parametrize("how", ["file", "state_dict", "copy"])
def test_a_new_writer_does_not_go_on_with_a_saved_episode(build, stream, how, tmp_path):
    saved, loaded = build(), build()
    walk(writer := saved.writer(stream), 0, 4)
    if how == "file":
        saved.save(tmp_path / "buffer")
        loaded.load(tmp_path / "buffer")
    elif how == "state_dict":
        loaded.load_state_dict(saved.state_dict())
    else:
        loaded = copy.deepcopy(saved)
    Child(walk, loaded.writer(stream), 4, 8).result()
    assert joined_steps(loaded) == episodes((0, 4), (4, 8))
    walk(writer, 4, 8)
    saved.end_episode()
    assert joined_steps(saved) == episodes((0, 8))


@pytest.mark.parametrize("stream", [None, 0])
def test_a_live_writer_does_not_go_on_with_a_loaded_episode(build, stream):
    buffer = build()
    walk(writer := buffer.writer(stream), 0, 4)
    state = buffer.state_dict()
    walk(writer, 4, 6)
    buffer.load_state_dict(state)
    walk(writer, 4, 8)
    buffer.end_episode()
    assert joined_steps(buffer) == episodes((0, 4), (4, 8))


def test_a_dropped_writers_episode_is_cut_and_its_stream_is_free_again():
    buffer = presets.fifo(100, n_step=3, gamma=1.0, max_streams=2)
    for start in range(0, 10, 2):
        walk(buffer.writer(), start, start + 2)
    until(lambda: buffer.can_sample(10))
    assert joined_steps(buffer) == episodes(*((start, start + 2) for start in range(0, 10, 2)))


def test_writers_may_name_one_stream_where_no_steps_are_joined():
    buffer = presets.fifo(100)
    writers = [buffer.writer(stream=0), buffer.writer(stream=0)]
    for x in range(6):
        walk(writers[x % 2], x, x + 1)
    assert buffer.contents().obs[:, 0].tolist() == list(range(6))
