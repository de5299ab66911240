"""Ragged fields against lists of rows, padded one at a time."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch

import rlblocks as rl
from tests.behaviour.kit import no_host_reads, walk
from tests.behaviour.own_blocks import anywhere

WIDTH, FILL = 12, -7
ON_CPU = {"device": "cpu"}
KINDS = {
    "plain": {},
    "reservoir": {"eviction": rl.Reservoir()},
    "lowest": {"eviction": rl.DropLowest("p")},
    "n-step on read": {"readers": [rl.NStep(3, 0.5)]},
    "n-step on write": {"readers": [rl.NStep(3, 0.5)], "eviction": anywhere},
    "slices": {"readers": [rl.Slice(3, 1, ends="pad")]},
    "slices on write": {"readers": [rl.Slice(3, ends="pad")], "join": "write"},
    "segments": {"readers": [rl.Slice(2, ends="pad")], "eviction": rl.Reservoir(4)},
}


def tokens_of(k):
    """Some are empty, and some end in the fill or in zeros."""
    return [[k, 0, FILL][i % 3] for i in range(k * 5 % 11)]


def padded(rows, width=None, fill=FILL):
    width = width or max(map(len, rows), default=0)
    return [list(row) + [fill] * (width - len(row)) for row in rows]


def steps(stop, start=0):
    rows = walk(stop, start, episode=7)
    tokens = {"tokens": rows["k"], "next_tokens": rows["k"] + 1}
    tokens = {n: [np.array(tokens_of(k), np.int32) for k in ks] for n, ks in tokens.items()}
    return rows | tokens | {"k": rows["k"] + 1}  # so that only padding has a k of 0


def assert_right(batch, width):
    """Each row has the tokens of its own step, and the next ones of the step where it ends."""
    real = batch.k.flatten() > 0
    for name, numbers in ("tokens", batch.obs), ("next_tokens", batch.next_obs):
        pairs = zip(numbers.flatten().tolist(), real, strict=True)
        rows = [tokens_of(k) if is_real else [] for k, is_real in pairs]
        assert batch[name].dtype == torch.int32
        assert batch[name].flatten(0, batch.k.ndim - 1).tolist() == padded(rows, width)
        assert batch[f"{name}_length"].dtype == torch.int64
        assert batch[f"{name}_length"].flatten().tolist() == [*map(len, rows)]


@pytest.fixture
def width(kit):
    return None if kit.on_cpu else WIDTH


@pytest.fixture
def build(kit, width):
    def total(rows, table):
        return (
            rows["tokens"].flatten(1).sum(1).abs()
            + rows["tokens_length"].view(rows.count, -1)[:, 0]
        )

    def build(capacity=24, width=width, **options):
        ragged = rl.Ragged(torch.int32, fill=FILL, width=width)
        options = {"fields": {"tokens": ragged, "next_tokens": ragged}} | copy.deepcopy(options)
        return rl.Buffer(capacity, priorities={"p": total}, **kit.options | options)

    return build


@pytest.mark.filterwarnings("ignore:the checkpoint had dropped")
@pytest.mark.parametrize("kind", KINDS)
def test_rows_keep_their_tokens_under_every_policy_and_join(build, width, kind, tmp_path):
    buffer, rng, k = build(**KINDS[kind]), random.Random(0), 0
    for turn in range(6):
        count = rng.choice([4, 9, 30])
        ids = buffer.extend(steps(k + count, k))
        buffer.add({name: each[0] for name, each in steps(k + count + 1, k + count).items()})
        buffer.remove(ids[:1])
        k += count + 1
        if turn == 1:
            buffer.save(tmp_path / "file")
            buffer = build(**KINDS[kind])
            buffer.load(tmp_path / "file")
        if turn == 2:
            torch.save(buffer.to("cpu").state_dict(), tmp_path / "state")
            buffer = build(16, **KINDS[kind])
            buffer.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
        if turn == 3:
            buffer = copy.deepcopy(buffer)
            buffer.end_episode()
        assert_right(buffer.contents().to("cpu"), width)
        if buffer.can_sample(1):
            assert_right(buffer.sample(9).to("cpu"), width)
            assert_right(buffer.sample(2, batches=3).to("cpu"), width)
    assert buffer.can_sample(1)


def test_padded_rows_and_their_lengths_need_no_read_of_the_device(kit):
    rows = [tokens_of(k) for k in range(9)]
    given = {"tokens": padded(rows, 15, 99), "tokens_length": [*map(len, rows)]}
    given = {name: torch.tensor(each).to(kit.device) for name, each in given.items()}
    fields = {"tokens": rl.Ragged(torch.int64, fill=FILL, width=WIDTH)}
    buffer = rl.Buffer(20, fields=fields, **kit.options)
    buffer.extend(given)
    with no_host_reads(kit.device):
        ids = buffer.extend(given)
        buffer.update_items(ids.flip(0), given)
        buffer.add({"tokens": given["tokens"][0, :3]})
        again = buffer.extend({"tokens": [given["tokens"][1, :2], given["tokens"][0, :0]]})
        batch, drawn, short = buffer.get(ids), buffer.sample(5), buffer.get(again)
    assert batch.tokens.tolist() == padded(rows[::-1], WIDTH)
    assert drawn.tokens.shape == (5, WIDTH)
    assert short.tokens.tolist() == padded([[1, 0], []], WIDTH)
    assert buffer.contents().tokens[-3].tolist() == padded([[99] * 3], WIDTH)[0]
    for length in -1, WIDTH + 1:
        with kit.reports(buffer, "length", "length outside"):
            buffer.extend(given | {"tokens_length": torch.full([9], length).to(kit.device)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.uint8])
def test_entries_may_have_axes_and_fields_may_be_nested(kit, width, dtype):
    fields = {"seen": {"points": rl.Ragged(dtype, fill=1, width=width)}}
    buffer = rl.Buffer(9, fields=fields, **kit.options)
    rows = [[], torch.zeros(3, 2, requires_grad=True), np.zeros((2, 4)).T[:1], torch.zeros(0, 2)]
    ids = buffer.extend({"seen": {"points": rows, "k": [0, 1, 2, 3]}})
    seen = buffer.get(ids).to("cpu").seen
    assert seen["points_length"].tolist() == [0, 3, 1, 0] and seen["points"].dtype == dtype
    wanted = padded([[[0, 0]] * n for n in (0, 3, 1, 0)], width, [1, 1])
    assert seen["points"].float().tolist() == wanted
    assert buffer.get(ids[:1]).seen["points"].shape == (1, width or 0, 2)


def test_updates_removals_and_copies_of_rows(build, width):
    buffer = build()
    ids = buffer.extend(steps(6))
    buffer.update_items(ids[[1, 2, 1]], {"tokens": [[5], [], [6, 7]], "p": [1, 2, 3]})
    buffer.update_items(ids[3], {"tokens": [8, 9, 9]})
    buffer.remove(ids[4])
    rows = [tokens_of(0), [6, 7], [], [8, 9, 9], tokens_of(5)]
    other = build()
    other.extend(buffer.contents())
    for each in buffer, other:
        assert each.contents().tokens.tolist() == padded(rows, width)
        assert each.contents().tokens_length.tolist() == [*map(len, rows)]
    assert buffer.get(ids[[4, 1]]).tokens.tolist() == padded([[], [6, 7]], width)
    assert buffer.table.rows([1], "tokens")["tokens"].tolist() == padded([[6, 7]], width)
    assert buffer.table["tokens_length"][:4].tolist() == [0, 2, 0, 3]


def test_an_update_never_takes_padding_for_tokens(build, width):
    buffer = build()
    batch = buffer.get(buffer.extend(steps(3)))
    with pytest.raises(ValueError, match="also give 'tokens_length'"):
        buffer.update_items(batch.ids, {"tokens": batch.tokens + 1})
    buffer.update_items(batch.ids, {"tokens": batch.tokens + 1, "tokens_length": [0, 5, 10]})
    wanted = [[token + 1 for token in tokens_of(k)] for k in range(3)]
    assert buffer.contents().tokens.tolist() == padded(wanted, width)


def test_a_batch_that_its_longest_row_makes_too_large_is_refused(kit, monkeypatch):
    buffer = rl.Buffer(9, fields={"tokens": rl.Ragged(torch.int32)}, **kit.options | ON_CPU)
    buffer.add({"tokens": np.ones(250_000, np.int32)})
    monkeypatch.setattr("rlblocks.storage.free_memory.free_host_memory", lambda: 10**8)
    with pytest.raises(MemoryError, match="lower batch_size"):
        buffer.sample(200)


def test_a_reader_sees_padded_steps(build, width):
    def earlier(window):
        return {"earlier": window.at("tokens", -1), "count": window.at("tokens_length", -1)}

    earlier.before, earlier.after = 1, 0
    buffer = build(readers=[earlier])
    batch = buffer.get(buffer.extend(steps(5))[1:])
    assert batch.earlier.tolist() == padded([*map(tokens_of, range(4))], width)
    assert batch.count.tolist() == [len(tokens_of(k)) for k in range(4)]


def test_ragged_observations_are_compared_for_gaps(kit, width):
    ragged = rl.Ragged(torch.int64, width=width)
    buffer = rl.Buffer(
        9, fields={"obs": ragged, "next_obs": ragged}, readers=[rl.NStep(2, 1.0)], **kit.options
    )
    row = {"reward": 1.0, "terminated": False, "truncated": False}
    buffer.add(row | {"obs": [1], "next_obs": [1, 2]})
    buffer = pickle.loads(pickle.dumps(buffer)) if kit.on_cpu else buffer
    buffer.add(row | {"obs": [1, 2], "next_obs": [1, 2, 3]})
    with pytest.warns(match="new episode") if kit.on_cpu else no_host_reads(kit.device):
        buffer.add(row | {"obs": [1, 2, 3, 0], "next_obs": [4], "terminated": True})
    batch = buffer.get(buffer.contents().ids)
    assert batch.reward.tolist() == [2, 1, 1]
    assert batch.next_obs.tolist() == padded([[1, 2, 3], [1, 2, 3], [4]], width, 0)


@pytest.mark.parametrize("names", [["tokens"], ["tokens", "info"]])
def test_equal_rows_hash_alike_whatever_comes_with_them(kit, width, names):
    def hashes(**options):
        buffer = rl.Buffer(
            9,
            fields={"tokens": rl.Ragged(torch.int64, width=width)},
            priorities={"hash": lambda rows, table: rows.hashes(*names)},
            **kit.options | options,
        )
        for rows in [[1, 2], [1, 2, 0]], [[1, 2], [1] * 9]:
            buffer.extend({"tokens": rows, "info": {"task": [0, 0]}})
        return buffer.contents().hash.tolist()

    found = hashes()
    assert found[0] == found[2] and len(set(found)) == 3 and found == hashes(**ON_CPU)


def test_a_mix_pads_its_parts_to_one_width(build, width):
    short, long = build(), build(eviction=rl.Reservoir())
    short.extend(steps(10, 9)), long.extend(steps(3))
    mix = rl.Mix([rl.Mix([short, build()], [1, 0]), long], seed=0)
    batch = mix.sample(40)
    for each in batch, mix.sample(4, batches=2), mix.get(batch.ids[[0, -1]]):
        assert_right(each.to("cpu"), width)
    mix.update_items(batch.ids[[0, -1]], {"tokens": [[1], [2, 3]]})
    assert mix.get(batch.ids[[0, -1]]).tokens.tolist() == padded([[1], [2, 3]], width)
    with pytest.raises(ValueError, match="one fill"):
        rl.Mix([short, rl.Buffer(3, fields={"tokens": rl.Ragged(torch.int32)})])


def test_batches_are_delivered_and_buffers_moved(kit, build):
    buffer = build(device="cpu", deliver_to=kit.device, width=WIDTH)
    buffer.extend(steps(9))
    assert buffer.sample(3).tokens.device.type == kit.device
    assert_right(buffer.to(kit.device).sample(9).to("cpu"), WIDTH)


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ({"tokens": [[1], [1.5]]}, ValueError, "int32, which cannot hold 1.5"),
        ({"tokens": [[1], np.array([2**40])]}, ValueError, "cannot hold"),
        ({"tokens": [[1], np.ones((2, 3), np.int32)]}, ValueError, r"\[length\], got \[2, 3\]"),
        ({"tokens": [1, 2]}, ValueError, "extend a list of them"),
        ({"tokens": 3}, TypeError, "one array a row"),
        ({"tokens": [[1], "text"]}, TypeError, "numbers"),
        ({"tokens": [[1], [1] * 13]}, ValueError, "width=12"),
        ({"tokens": np.ones((2, 13), np.int32)}, ValueError, "width=12"),
        ({"tokens": [[1], [1]], "tokens_length": [1, 2]}, ValueError, "length of its row, 1"),
        ({"tokens": [[1], [1]], "tokens_length": [1]}, ValueError, "one length a row"),
        ({"tokens": [[1], [1]], "tokens_length": [1.0, 1.0]}, TypeError, "integers"),
        ({"tokens_length": [1, 1]}, ValueError, "'tokens'"),
    ],
)
def test_wrong_rows_are_refused_and_change_nothing(kit, rows, error, message):
    buffer = rl.Buffer(9, fields={"tokens": rl.Ragged("int32", width=WIDTH)}, **kit.options)
    ids = buffer.extend({"tokens": [[4], [5, 6]]})
    for call in buffer.extend, lambda rows: buffer.update_items(ids, rows):
        with pytest.raises(error, match=message):
            call(rows)
    assert buffer.contents().tokens.tolist() == padded([[4], [5, 6]], WIDTH, 0)


def test_what_ragged_fields_cannot_do_is_refused(build):
    for options in {"fill": 0.5}, {"fill": "x"}, {"width": 0}, {"shape": [-1]}:
        with pytest.raises(ValueError, match=next(iter(options))):
            rl.Ragged(torch.int32, **options)
    with pytest.raises(ValueError, match="width="):
        rl.Buffer(3, fields={"tokens": rl.Ragged(torch.int32)}, device="meta")
    with pytest.raises(ValueError, match="no other field"):
        rl.Buffer(3, fields={"tokens": rl.Ragged(torch.int32), "tokens_length": torch.int32})
    buffer = build()
    ids = buffer.extend(steps(4))
    with pytest.raises(ValueError, match=r"table\.rows"):
        buffer.table["tokens"]
    with pytest.raises(TypeError, match="ragged"):
        buffer.update_items(ids[:1], {"tokens": [[1]]}, reduce="add")
    with pytest.raises(ValueError, match="ragged rows, and has no sum"):
        build(readers=[rl.NStep(2, 0.5, sums=["tokens"])]).extend(steps(4))
    state = buffer.state_dict()
    with pytest.raises(rl.CheckpointError, match="raise its width"):
        build(width=3).load_state_dict(state)
    with pytest.raises(rl.CheckpointError, match=r"Ragged\(int32\); declare"):
        build(fields=None).load_state_dict(state)
    state["rows"]["tokens"][1] += b"1"
    with pytest.raises(rl.CheckpointError, match="do not have their lengths"):
        buffer.load_state_dict(state)


@pytest.mark.parametrize("kind", ["plain", "reservoir", "lowest"])
def test_memory_and_checkpoints_take_the_room_of_the_tokens_held(kit, kind, tmp_path):
    if not kit.on_cpu:
        pytest.skip("a device stores the width")
    fields, priorities = {"tokens": rl.Ragged(torch.int32)}, {"p": rl.RandomPriority()}
    buffer = rl.Buffer(
        1000, fields=fields, priorities=priorities, **copy.deepcopy(KINDS[kind]) | kit.options
    )
    buffer.extend({"tokens": [np.ones(10, np.int32)] * 999 + [np.ones(100_000, np.int32)]})
    buffer.save(tmp_path / "file")
    assert 439_960 < (tmp_path / "file").stat().st_size < 500_000 < buffer.nbytes < 600_000
    for lengths in np.random.default_rng(0).integers(16, 4096, (5, 1000)):
        ids = buffer.extend({"tokens": [np.ones(n, np.int32) for n in lengths]})
    buffer.remove(ids[::2])
    torch.save(buffer.state_dict(), file := io.BytesIO())
    held = 4 * int(buffer.contents().tokens_length.sum())
    assert held < buffer.nbytes < 1.05 * held and file.tell() < 1.05 * held


@pytest.mark.parametrize("copies", [True, False])
def test_an_object_keeps_neither_the_tensor_behind_a_slice_nor_its_graph(kit, copies):
    if not kit.on_cpu:
        pytest.skip("objects live on the CPU")
    large, array, whole = torch.ones(64, 512, requires_grad=True) * 2, np.ones(999), torch.ones(3)
    buffer = rl.Buffer(9, fields={"x": object}, copy_objects=copies, **kit.options)
    ids = buffer.extend(
        {"x": [large[0, :5], {"a": [large.detach()[1, :5]]}, array[:5], whole, None]}
    )
    buffer.update_items(ids[4:], {"x": large[:1, :5]})
    held = buffer.table["x"]
    for tensor in held[0], held[1]["a"][0], held[4]:
        assert tensor.tolist() == [2] * 5 and tensor.untyped_storage().nbytes() == 20
        assert tensor.grad_fn is None
    assert held[2].base is None and (held[3] is whole) != copies
