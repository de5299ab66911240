"""`get`, `remove`, `batches=` and `reduce=` inside `torch.compile(fullgraph=True)`."""

import torch

from rlblocks import Buffer
from tests.devices.cases import assert_same, build, feed, plain


def test_one_graph_serves_rows_that_are_removed_as_they_are_used():
    def step(buffer):
        ids = buffer.sample(3, batches=2).ids
        buffer.update_items(ids, {"surprise": torch.ones(2, 3)}, reduce="add")
        buffer.remove(ids[0, :1])
        return buffer.get(ids)

    torch.compiler.reset()
    buffer, twin = (build(("prioritized", {}), backend="auto") for _ in range(2))
    compiled = torch.compile(lambda: step(buffer), fullgraph=True, backend="aot_eager")
    for each in buffer, twin:
        each.remove(each.extend(*feed(0))[:1])  # the first builds an index, which a graph cannot
    for call in range(1, 4):
        for each in buffer, twin:
            each.extend(*feed(call))
        with torch.compiler.set_stance("fail_on_recompile" if call > 1 else "default"):
            batch = compiled()
        assert_same(plain(batch), plain(step(twin)))
    assert_same(plain(buffer.contents()), plain(twin.contents()))


def test_keys_that_a_graph_changes_are_found_outside_it():
    torch.compiler.reset()
    buffer = Buffer(9, priorities={"key": lambda rows, table: rows["x"]})
    ids, keyed = buffer.extend({"x": torch.arange(4.0)}), buffer.table.keyed("key")
    update = torch.compile(buffer.update_items, fullgraph=True, backend="aot_eager")
    update(ids[:2], {"key": torch.tensor([70.0, 80.0])})
    assert keyed.find([0.0, 70, 80, 3]).tolist() == [-1, 0, 1, 3]
