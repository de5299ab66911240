import collections
import copy

import numpy as np
import pytest
import torch

from rlblocks import FIFO, Buffer


def test_more_rows_than_the_capacity(kit):
    buffer = kit.buffer(4)
    ids = buffer.extend({"k": np.arange(10)})
    assert buffer.held() == [6, 7, 8, 9] and (ids != -1).tolist() == [False] * 6 + [True] * 4


ROW = {"obs": np.zeros(3, np.float32), "pixel": np.uint8(1), "count": 1}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW | {"obs": np.zeros(1, np.float32)}, r"'obs' must have shape \[3\], got \[1\]"),
        (ROW | {"obs": 0.0}, r"'obs' must have shape \[3\], got \[\]"),
        (ROW | {"obs": np.zeros((1, 3), np.float32)}, "add takes one row"),
        (ROW | {"obs": {"x": np.zeros(3)}}, "'obs'"),
        ({"obs": ROW["obs"], "count": 1}, "'pixel' is missing"),
        (ROW | {"other": 1}, "'other' is extra"),
        (ROW | {"pixel": 300.7}, "'pixel' is stored as uint8"),
        (ROW | {"pixel": -1}, "'pixel' is stored as uint8"),
        (ROW | {"count": 0.5}, "'count' is stored as int64"),
        (ROW | {"count": float("nan")}, "'count' is stored as int64"),
        (ROW | {"count": "one"}, "'count' must hold numbers.*object"),
        (ROW | {"count": None}, "'count' must hold numbers"),
        (ROW | {"obs": np.zeros(3, complex)}, "'obs' is stored as float32"),
        ([1, 2], "must be a mapping"),
    ],
)
def test_a_bad_row_names_its_field_and_changes_nothing(kit, row, message):
    buffer = kit.buffer(1)
    buffer.add(ROW | {"obs": np.ones(3, np.float32)})
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.buffer.add(row)
    assert buffer.held("obs") == [[1, 1, 1]] and buffer.held("pixel") == [1]


def test_bad_calls_of_extend(kit):
    buffer = kit.buffer(4)
    for rows, options, message in [
        ({"a": [1, 2], "b": [1]}, {}, "'a' has 2, 'b' has 1"),
        ({"a": 1}, {}, "extend takes many rows"),
        ({}, {}, "at least one field"),
        ({1: [1]}, {}, "names must be strings"),
        ({"a": [[1], [2, 3]]}, {}, "'a' must hold numbers of one shape"),
        ({"a": [1, 2]}, {"streams": [0]}, "one for each of 2 rows"),
        ({"a": [1, 2]}, {"streams": -1}, "streams must be from 0"),
        ({"a": [1, 2]}, {"streams": [0.5, 1]}, "streams must be integers"),
        ({"a": [1, 2]}, {"mask": [True]}, r"mask must have shape \[2\]"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            buffer.buffer.extend(rows, **options)
    assert buffer.extend({"nothing": np.zeros((0, 2))}).tolist() == []
    buffer.add({"k": 1})  # none of those fixed the fields
    assert buffer.held() == [1]


def test_a_first_call_that_a_block_refuses_fixes_no_fields(kit):
    buffer = kit.preset("reward", 4)
    with pytest.raises(ValueError, match="no field or column 'reward'"):
        buffer.add({"rewards": 1.0})
    buffer.add({"reward": -2})
    assert buffer.held("abs_reward") == [2]


def test_dtypes_of_the_first_row(kit):
    buffer = kit.buffer(4, fields={"time": torch.float64, "cell": ((2,), np.int16)})
    row = {"reward": 0, "x": np.float64(1), "n": 2, "flag": True, "time": 1e9 + 0.5, "cell": [1, 2]}
    buffer.buffer.add(row)
    buffer.buffer.add(row | {"reward": 0.7, "x": 3, "n": 4.0, "flag": 0})
    contents = buffer.contents()
    dtypes = [str(value.dtype)[6:] for value in contents.fields.values()]
    assert dtypes == ["float32", "float32", "int64", "bool", "float64", "int16"]
    assert contents.reward[1] == np.float32(0.7) and contents.time[0].item() == 1e9 + 0.5
    for value in (2**24 + 1, 1e39):
        with pytest.raises(ValueError, match="'x' is stored as float32"):
            buffer.buffer.add(row | {"x": value})


def test_a_tensor_off_the_cpu_is_judged_by_its_dtype(kit):
    buffer = kit.buffer(4)
    buffer.add({"n": torch.tensor(1, dtype=torch.int16)})
    buffer.add({"n": torch.tensor(2, dtype=torch.uint8)})
    if kit.on_cpu:
        buffer.add({"n": torch.tensor(3)})
    else:
        with pytest.raises(ValueError, match="cannot hold int64"):
            buffer.add({"n": torch.tensor(3)})
    assert buffer.held("n") == [1, 2, 3][: 2 + kit.on_cpu]


DTYPES = "bool uint8 int8 int16 uint16 int32 uint32 int64 float16 bfloat16 float32 complex64"


def test_every_dtype_and_nesting_comes_back(kit):
    values = torch.arange(30).view(5, 2, 3)
    rows = {name: values.to(getattr(torch, name)) for name in [*DTYPES.split(), "float8_e4m3fn"]}
    rows["obs"] = collections.OrderedDict(arm=(values[:, 0], {"grip": values[:, 0, 0]}))
    rows |= {"wide": values.view(5, 6).repeat(1, 99), "none": values[:, :0]}
    buffer = kit.buffer(6)
    buffer.extend(rows)
    ids = buffer.extend(rows)  # around the end of the ring
    buffer.update_items(
        ids[:1], {"bfloat16": -values[:1].float(), "obs": {"arm": (values[4:, 1],)}}
    )
    rows["bfloat16"][0] *= -1
    contents = buffer.contents()
    assert contents.obs["arm"][0][1:].tolist() == [[27, 28, 29], *values[1:, 0].tolist()]
    assert contents.obs["arm"][1]["grip"][1:].tolist() == [0, 6, 12, 18, 24]
    for name in rows.keys() - {"obs"}:
        assert contents[name].dtype == rows[name].dtype
        assert contents[name][1:].tolist() == rows[name].tolist()


def test_an_image_takes_its_own_bytes(kit):
    buffer = kit.buffer(1000)
    buffer.add({"obs": np.zeros((84, 84), np.uint8)})
    assert buffer.sample(1).obs.dtype == torch.uint8
    assert 7056 <= buffer.nbytes / 1000 < 7056 + 40


def test_nothing_shares_memory(kit):
    buffer, array = Buffer(2, **kit.options), np.ones((2, 3), np.float32)
    buffer.extend({"obs": array}).zero_()
    array[:] = 5
    first, second = buffer.sample(2), buffer.sample(2)
    for tensor in (first.obs, first.weights, first.ids, buffer.contents().obs):
        tensor.fill_(7)
    for batch in (second, buffer.sample(2)):
        assert batch.obs.tolist() == [[1] * 3] * 2 and batch.weights.tolist() == [1, 1]
        assert 7 not in batch.ids.tolist()


def test_awkward_arrays(kit):
    buffer, expected = kit.preset("reward", 8), [2.0, 1.0]
    for values in [
        np.arange(1.0, 3, dtype=np.float32)[::-1],
        np.array(expected, ">f4"),
        np.frombuffer(np.array(expected, np.float32).tobytes(), np.float32),
        torch.tensor(expected, requires_grad=True),
    ]:
        buffer.buffer.extend({"reward": values})
    assert buffer.held("reward") == expected * 4 and not buffer.sample(1).reward.requires_grad


def test_a_buffer_made_under_inference_mode_works_outside_it(kit):
    with torch.inference_mode():
        buffer = kit.preset("prioritized", 4)
        buffer.add({"x": 1.0})
    buffer.add({"x": 2.0})
    batch = buffer.sample(2)
    buffer.update_items(batch.ids, {"surprise": [2.0, 3.0], "x": [4.0, 5.0]})
    assert buffer.held("x") == [4, 5] and not batch.x.is_inference()


def test_fields_named_like_a_batchs_attributes(kit):
    buffer = kit.buffer(1)
    buffer.add({"values": 1, "items": 2, "weights": 3, "ids": 4, "to": 5})
    batch = buffer.sample(1)
    assert [batch[name].item() for name in batch.fields] == [1, 2, 3, 4, 5]
    assert batch.values.item() == 1 and batch.weights.item() == 1.0
    with pytest.raises(AttributeError, match="did you mean 'items'"):
        _ = batch.item


def test_any_view_of_a_batch_keeps_its_memory_from_being_reused(kit):
    buffer = Buffer(100, **kit.options)
    buffer.extend({"k": np.arange(100)})
    views = [buffer.sample(8).k[2:].detach() for _ in range(10)]
    views += [torch.from_numpy(buffer.sample(8).ids.cpu().numpy()) for _ in range(10)]
    before = [view.tolist() for view in views]
    for _ in range(10):
        buffer.sample(8)
    assert [view.tolist() for view in views] == before and len(set(map(tuple, before))) == 20


def test_a_large_batch_on_two_threads(kit):
    buffer, threads = kit.buffer(50), torch.get_num_threads()
    buffer.extend({"k": np.arange(50), "wide": np.arange(50).repeat(3000).reshape(50, -1)})
    torch.set_num_threads(2)
    try:
        batch = buffer.sample(201)
    finally:
        torch.set_num_threads(threads)
    assert batch.wide.eq(batch.k[:, None]).all() and len(batch.k.unique()) > 20


def test_rows_from_zip_are_not_taken_for_nested_fields(kit):
    obs, reward = zip(*[(np.full(3, k), float(k)) for k in range(3)], strict=True)
    buffer = kit.buffer(8)
    buffer.buffer.extend({"obs": obs, "reward": reward})
    assert buffer.held("obs") == [[0] * 3, [1] * 3, [2] * 3]


def test_an_update_may_be_a_view_of_its_own_column(kit):
    buffer = kit.preset("prioritized", 6)
    ids = buffer.extend({"v": np.zeros((6, 1)), "surprise": np.arange(6.0)})
    buffer.update_items(ids.flip(0), {"surprise": buffer.table["surprise"], "v": np.arange(6.0)})
    assert buffer.held("surprise") == np.ravel(buffer.held("v")).tolist() == [5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize("width", [0, 3, 17, 129, 512, 513, 4095, 4096, 4097, 7056])
@pytest.mark.parametrize("third", [torch.int16, torch.bfloat16])
def test_rows_of_any_width_are_scattered_and_gathered_whole(kit, width, third):
    frames = np.random.default_rng(0).integers(256, size=(60, width), dtype=np.uint8)
    buffer, start = kit.preset("reservoir", 13), 0
    for count in 14, 5, 5, 1, 9, 5, 21:
        k = np.arange(start, start := start + count)
        buffer.extend({"frame": frames[k], "k": k, "third": torch.tensor(k).to(third)})
        batch = buffer.sample(count)
        drawn = batch.k.tolist()
        assert batch.frame.tolist() == frames[drawn].tolist() and batch.third.tolist() == drawn


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", ["uint16", "uint64", "complex32", "float8_e4m3fn", "bfloat16"])
def test_a_rare_dtype_survives_scattering_and_copying(kit, name):
    values = torch.arange(4.0).to(getattr(torch, name))
    buffer = kit.buffer(3)
    buffer.extend({"x": values})
    held = copy.deepcopy(buffer.buffer.to("cpu")).contents().x
    assert held.dtype == values.dtype and torch.equal(
        *(x.view(torch.uint8) for x in (held, values[1:]))
    )


def test_slices_of_a_field_without_values(kit):
    buffer = kit.preset("slices", 9, length=2, gamma=0.5)
    flags = np.zeros(4, bool)
    buffer.extend({"none": np.zeros((4, 0)), "terminated": flags, "truncated": flags})
    assert buffer.sample(3).none.shape == (3, 2, 0)


def test_the_bytes_do_not_depend_on_the_sizes_of_calls(kit):
    buffer = kit.preset("prioritized", 9)
    buffer.extend({"k": [0]})
    first = buffer.nbytes
    for count in range(2, 30):
        buffer.extend({"k": np.arange(count)})
    assert buffer.nbytes == first


def test_a_call_like_the_last_is_checked_all_the_same(kit):
    buffer = kit.buffer(9)
    good = {"x": np.zeros((3, 2), np.float32), "k": np.arange(3)}
    for bad in np.arange(2), np.zeros((3, 1), np.int64), np.array([0, 0.5, 1]):
        buffer.extend(good)
        with pytest.raises((ValueError, TypeError), match="'k'"):
            buffer.buffer.extend(good | {"k": bad})
    assert buffer.held("k") == [0, 1, 2] * 3


def test_slots_that_a_users_policy_keeps_stay_as_they_were(kit):
    kept = []

    def evict(rows, table):
        kept.append(FIFO()(rows, table))
        return kept[-1]

    buffer = kit.buffer(2, eviction=evict)
    for _ in range(2):
        buffer.extend({"k": np.arange(3)})
    assert [slots.tolist() for slots in kept] == [[0, 1, 0], [1, 0, 1]]
