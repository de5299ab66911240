"""Wrote the files in this folder, which never change. See README.md for how it was run."""

import json
import pickle
from pathlib import Path

import ray
import torch

import rlblocks
from tests.released import others
from tests.released.buffers import CAPACITY, STORED, build, every_block
from tests.released.script import END, SAVED_AT, after_loading, as_lists, play, seen

FILES = Path(__file__).with_name("stored")
MANY = 30_000  # draws, so that the recorded shares are nearly exact


def record(name, value):
    lines = ",\n".join(f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in value.items())
    (FILES / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def store(name, buffer):
    buffer.save(FILES / f"{name}.ckpt")
    torch.save(buffer.state_dict(), FILES / f"{name}.pt")
    (FILES / f"{name}.pkl").write_bytes(pickle.dumps(buffer))


def buffers():
    for name in STORED:
        buffer = build(name)
        play(buffer, 0, SAVED_AT, draws=0)
        store(name, buffer)
        expected = {"going on": after_loading(buffer, MANY)}
        for capacity in CAPACITY * 2 // 3, CAPACITY * 2:
            other = build(name, capacity)
            other.load(FILES / f"{name}.ckpt")
            expected[f"capacity {capacity}"] = seen(other, MANY, ids=False)
        record(name, expected)


def blocks():
    (FILES / "blocks.pkl").write_bytes(pickle.dumps(every_block()))
    built = {name: rlblocks.Buffer(CAPACITY, seed=0, **own) for name, own in every_block().items()}
    record("blocks", {name: play(buffer, 0, 12, MANY) for name, buffer in built.items()})


def the_others():
    table, mix = others.table(), others.mix(shares=[1, 3], loss_shares=[1, 1], seed=5)
    others.feed_table(table, 0, SAVED_AT, MANY)
    mix.sample(3)
    torch.save({"table": table.state_dict(), "mix": mix.state_dict()}, FILES / "table_and_mix.pt")
    batch = mix.sample(3)
    (FILES / "mix_and_batch.pkl").write_bytes(pickle.dumps((mix, batch)))

    odd = others.odd()
    others.feed_odd(odd, 0, 8)
    store("odd_fields", odd)

    model = others.sb3_model(n_steps=3, replay_buffer_kwargs={"seed": 0})
    others.feed_sb3(model.replay_buffer, 0, 31, MANY)
    model.save_replay_buffer(FILES / "sb3.pkl")

    with others.shards() as shards:
        others.feed_shards(shards, 0, SAVED_AT)
        shards.save(FILES / "shards")
        shards.load(FILES / "shards")
        of_shards = others.feed_shards(shards)
    ray.shutdown()

    expected = {
        "table": [as_lists(table.contents()), *others.feed_table(table, SAVED_AT, END, MANY)],
        "mix": others.seen_of_mix(mix, MANY),
        "batch": as_lists(batch),
        "odd fields": [others.feed_odd(odd, 8, stop) for stop in (8, 12)],
        "sb3": [others.feed_sb3(model.replay_buffer, 31, stop, MANY) for stop in (31, 36)],
        "shards": of_shards,
    }
    record("others", expected)


if __name__ == "__main__":
    FILES.mkdir()  # which refuses to write over what is frozen
    for write in buffers, blocks, the_others:
        write()
