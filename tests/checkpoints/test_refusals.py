"""What cannot be loaded is refused with its reason, and the buffer goes on as if never asked."""

import contextlib
import copy
import errno
import os
import random

import pytest
import torch

import rlblocks as rl
from rlblocks import CheckpointError, presets
from rlblocks.checkpoint import file
from tests.checkpoints.raw import assert_same, pack, unpack
from tests.checkpoints.runs import INDEXED, LAYOUTS, Run, both_backends, build, started

ROUNDS = 400 if os.environ.get("RLBLOCKS_THOROUGH") else 25


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.ckpt"


@contextlib.contextmanager
def refused(buffer, message, run=None):
    twin = copy.deepcopy(buffer)
    with pytest.raises(CheckpointError, match=message):
        yield
    assert_same(buffer.state_dict(), twin.state_dict())
    if run is not None:
        assert_same(copy.deepcopy(run).play(buffer, 10), run.play(twin, 10))


DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "damaged": lambda data: data[:400] + bytes(x ^ 255 for x in data[400:408]) + data[408:],
    "newer format": lambda data: pack(*unpack(data), version=4),
    "not a checkpoint": lambda data: b"PK\3\4" + data,
    "not the state of": lambda data: pack(b"", {"pickled": [], "state": 3}),
}


@pytest.mark.parametrize("calls", [0, 30])
@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_file(path, reason, calls):
    started("prioritized")[0].save(path)
    path.write_bytes(DAMAGE[reason](path.read_bytes()))
    buffer, run = started("prioritized", calls)
    with refused(buffer, reason, run):
        buffer.load(path)


@pytest.mark.parametrize(
    ("saver", "loader", "message"),
    [
        ("fifo", "reservoir", r"eviction is FIFO\(\) there and Reservoir"),
        ("prioritized", "fifo", "priority 'surprise' is SurprisePriority.* absent here"),
        ("fifo", "epochs", "sampler is UniformSampler"),
        ("fifo n_step", "fifo", r"readers is NStep\(n=3.* none here"),
        ("slices", "slices by episode", "readers is Slice.*ends='avoid'"),
    ],
)
def test_other_blocks(saver, loader, message):
    buffer, run = started(loader)
    with refused(buffer, f"other blocks: .*{message}", run):
        buffer.load_state_dict(started(saver)[0].state_dict())


def holding(row, **options):
    buffer = presets.fifo(4, **options)
    buffer.add(row)
    return buffer


@pytest.mark.parametrize(
    "row", [{"b": [1.0]}, {"a": [1]}, {"a": 1.0}, {"a": [1.0], "b": 1}, {"a": {"b": [1.0]}}]
)
def test_other_fields(row):
    state = holding(row).state_dict()
    buffer = holding({"a": [2.0]})
    with refused(buffer, r"other fields: .* this buffer has 'a' float32\[1\]"):
        buffer.load_state_dict(state)
    if "a" not in row or len(row) == 1:
        buffer = presets.fifo(4, fields={"a": ((1,), torch.float32)})
        with refused(buffer, r"other fields: .* this buffer declares 'a' float32\[1\]"):
            buffer.load_state_dict(state)


def test_the_order_of_fields_does_not_matter():
    buffer = holding({"a": 1, "b": 2})
    buffer.load_state_dict(holding({"b": 4, "a": 3}).state_dict())
    assert (buffer.contents().a.item(), buffer.contents().b.item()) == (3, 4)


def test_other_names_for_the_time_fields():
    buffer = build("fifo n_step", time_fields=rl.TimeFields(reward="pay"))
    with refused(buffer, "other fields: .*needs a field 'pay'"):
        buffer.load_state_dict(started("fifo n_step")[0].state_dict())


def test_too_many_streams_and_the_fields_stay_open():
    source, buffer = build("reservoir n_step"), build("reservoir n_step", max_streams=2)
    source.add(Run().step(2), stream=2)
    with refused(buffer, "3 streams; raise max_streams"):
        buffer.load_state_dict(source.state_dict())
    buffer.add({"reward": 1.0, "next_obs": 3, "terminated": True, "truncated": False})
    assert buffer.contents().next_obs.tolist() == [3]


@pytest.mark.parametrize("capacity", [18, 36])
def test_a_block_that_refuses_its_state_undoes_the_other_blocks(capacity):
    state = started("own blocks")[0].state_dict()
    state["block_states"]["sampler"]["generators"][0] = torch.zeros(3, dtype=torch.uint8)
    buffer, run = started("own blocks", 20, capacity=capacity)
    with refused(buffer, "the sampler cannot take its saved state", run):
        buffer.load_state_dict(state)


def test_sizes_that_cannot_fit_are_refused_before_allocating():
    empty = holding({"a": [1.0]})
    empty.clear()
    state = empty.state_dict()
    state["fields"]["a"][0], state["rows"]["a"] = [2**48], torch.empty(0, 2**48)
    with pytest.raises(ValueError, match=r"needs [\d,]+ bytes"):
        presets.fifo(4).load_state_dict(state)


def test_a_disk_that_fails_in_mid_load_leaves_an_empty_buffer_that_works(path, monkeypatch):
    buffer, run = started("prioritized")
    buffer.save(path)
    read = file._Reader.read

    def failing(reader, offset, count):
        if buffer._table._unfinished:  # the table is being overwritten
            raise OSError(errno.EIO, "Input/output error")
        return read(reader, offset, count)

    monkeypatch.setattr(file._Reader, "read", failing)
    with pytest.raises(CheckpointError, match=r"the buffer is empty: .*Input/output"):
        buffer.load(path)
    assert len(buffer) == 0
    assert run.play(buffer, 30)[-1]["len"] == 36


def test_seeded_damage_to_a_file_is_always_noticed(path):
    started("surprise n_step frames")[0].save(path)
    whole, rng = path.read_bytes(), random.Random(0)
    buffer = started("surprise n_step frames", 20)[0]
    before = buffer.state_dict()
    for _ in range(8 * ROUNDS):
        start = rng.randrange(len(whole))
        stop = start + rng.choice([0, 1, 8, 500, len(whole)])
        damaged = whole[:start] + rng.randbytes(rng.choice([1, 8, 500])) + whole[stop:]
        if damaged != whole:
            path.write_bytes(damaged)
            with pytest.raises(CheckpointError):
                buffer.load(path)
    assert_same(buffer.state_dict(), before)


# Kernels work on raw memory, so an edit that got through could end the process, not just the test.

NUMBERS = [0, 1, -1, 2, 3, 35, 36, 37, 1000, 2**31, 2**40, 2**62, -(2**62), 2**63 - 1, -(2**63)]
REALS = [0.0, -1.0, 1e308, -1e308, float("inf"), float("nan")]
JUNK = [None, "", "float64", "object", [], {}, [3], [[1], "int8"], 2**70, torch.ones(2), *REALS]


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def edit(state, rng):
    """Mostly values that kernels look at; else any entry, in any way."""
    if rng.random() < 0.5:
        names = ["ids", "arrivals", "counters", "columns", "marks", "streams", "block_states"]
        name = rng.choice(names)
        options = [(state, name), *(places(state[name]) if isinstance(state[name], dict) else ())]
        parent, key = rng.choice(options)
        value = parent[key]
        if isinstance(value, torch.Tensor) and value.numel():
            number = torch.tensor(rng.choice(REALS if value.is_floating_point() else NUMBERS))
            start = rng.randrange(value.numel())
            value.view(-1)[start : start + rng.choice([1, 99])] = number.to(value.dtype)
        else:
            parent[key] = rng.choice(NUMBERS)
        return
    parent, key = rng.choice(list(places(state)))
    value, luck = parent[key], rng.random()
    if luck < 0.15:
        del parent[key]
    elif luck < 0.3 and isinstance(parent, dict):
        parent[rng.choice([7, ("obs", 1), ("info",), "surprise", "other"])] = parent.pop(key)
    elif luck < 0.8 and isinstance(value, torch.Tensor) and value.ndim:
        changes = [value[1:], value[..., None], value.flip(0), value.int(), value.to("meta")]
        parent[key] = rng.choice(
            [*changes, value.to_sparse(), value.tolist(), value[:1].expand_as(value)]
        )
    else:
        parent[key] = rng.choice(JUNK + NUMBERS)


def load_or_refuse(buffer, load):
    """Whether it loaded. If so, the buffer must work, and hold a state that loads."""
    before = buffer.state_dict()
    try:
        load()
    except CheckpointError:
        assert_same(buffer.state_dict(), before)
        return False
    run = Run()
    buffer.end_episode()
    buffer.extend(*run.steps(9))
    if buffer.can_sample(1):
        buffer.sample(50)
    assert len(buffer.contents()) == len(buffer)
    return True


@both_backends
@pytest.mark.parametrize("kind", INDEXED)
def test_no_edited_state_breaks_a_buffer(kind, backend):
    rng, state = random.Random(f"{kind} {backend}"), started(kind)[0].state_dict()
    outcomes = []
    for _ in range(ROUNDS):
        edited = copy.deepcopy(state)
        edit(edited, rng)
        buffer = build(kind, rng.choice([18, 36, 36, 60]), backend=backend)
        outcomes.append(load_or_refuse(buffer, lambda: buffer.load_state_dict(edited)))  # noqa: B023
    assert 0 < sum(outcomes) < len(outcomes)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_nor_does_a_file_with_changed_data_and_right_checksums(path, kind):
    started(kind)[0].save(path)
    data, index = unpack(path.read_bytes())
    rng, outcomes = random.Random(kind), []
    for _ in range(ROUNDS):
        start = rng.randrange(len(data) - 8)
        path.write_bytes(pack(data[:start] + rng.randbytes(8) + data[start + 8 :], index))
        buffer = build(kind)
        outcomes.append(load_or_refuse(buffer, lambda: buffer.load(path)))  # noqa: B023
    assert 0 < sum(outcomes) < len(outcomes)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_rows_must_have_the_shape_that_new_rows_will_have(kind):
    state, buffer = started(kind)[0].state_dict(), build(kind)
    state["rows"]["next_obs"] = state["rows"]["next_obs"][..., :1]
    with refused(buffer, "'next_obs' is not 36 rows of float32", Run()):
        buffer.load_state_dict(state)
