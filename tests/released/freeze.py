"""Wrote each release's folder, whose files never change. See README.md for how it was run."""

import json
import pickle
import shutil
import sys
import tempfile
from fractions import Fraction
from pathlib import Path

import ray
import torch

import rlblocks
from tests.released import others
from tests.released.buffers import CAPACITY, STORED, build, every_block
from tests.released.script import END, SAVED_AT, after_loading, as_lists, before_saving, play, seen

RELEASE = sys.argv[1]
FILES = Path(__file__).with_name(RELEASE)
MANY = 30_000  # draws, so that the recorded shares are nearly exact


def record(name, value):
    lines = ",\n".join(f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in value.items())
    (FILES / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def store_pickle(name, value):
    (FILES / f"{name}.pkl").write_bytes(pickle.dumps(value))


def store(name, buffer):
    buffer.save(FILES / f"{name}.ckpt")
    torch.save(buffer.state_dict(), FILES / f"{name}.pt")
    store_pickle(name, buffer)


def buffers():
    for name in STORED[RELEASE]:
        buffer = build(name, backend="numba" if "numba" in name else "auto")
        before_saving(buffer, name)
        store(name, buffer)
        expected = {"going on": list(after_loading(buffer, RELEASE, name, MANY))}
        for capacity in (CAPACITY * 2 // 3, CAPACITY * 2) if RELEASE == "4ca79cc" else ():
            other = build(name, capacity)
            other.load(FILES / f"{name}.ckpt")
            expected[f"capacity {capacity}"] = seen(other, MANY, ids=False)
        record(name, expected)


def blocks():
    store_pickle("blocks", every_block(RELEASE))
    traces = {
        name: play(rlblocks.Buffer(CAPACITY, seed=0, **own), 0, 12, MANY, name)
        for name, own in every_block(RELEASE).items()
    }
    record("blocks", traces)


def the_others():
    table, mix = others.table(), others.mix(shares=[1, 3], loss_shares=[1, 1], seed=5)
    others.feed_table(table, 0, SAVED_AT, MANY)
    mix.sample(3)
    torch.save({"table": table.state_dict(), "mix": mix.state_dict()}, FILES / "table_and_mix.pt")
    batch = mix.sample(3)
    store_pickle("mix_and_batch", (mix, batch))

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
    record("others", expected | ({} if RELEASE == "4ca79cc" else dict(later_ones())))


def later_ones():
    table = others.joining_table(backend="numba")
    others.feed_joining_table(table, others.walk(0, 31), MANY)
    torch.save(table.state_dict(), FILES / "joining_table.pt")
    store_pickle("joining_table", table)
    yield "joining table", others.feed_joining_table(table, others.walk(31, 36), MANY)

    source = build("fifo-n_step")
    source.extend(**others.walk(0, 10)[0])
    store_pickle("episodes", list(source.episodes()))
    yield "episodes", [as_lists(episode) for episode in source.episodes()]

    objects = rlblocks.presets.fifo(4, fields={"x": object})
    objects.extend({"x": [Fraction(1, 3), {"a": [1]}, None]})
    store("objects", objects)

    learners = others.learners()
    learners["ewc"].consolidate([learners["model"](torch.ones(2)).log_softmax(0)[1]])
    torch.save(learners["ewc"].state_dict(), FILES / "ewc.pt")
    store_pickle("learners", learners)
    yield "learners", others.seen_of_learners(learners)

    for library, feed in ("torchrl", others.feed_torchrl), ("tianshou", others.feed_tianshou):
        replay = others.trainer_buffer(library)
        feed(replay, 0, 31, MANY)
        store_pickle(library, replay)
        if library == "torchrl":
            torch.save(replay.state_dict(), FILES / "torchrl.pt")
            replay.dumps(FILES / "torchrl")
        yield library, feed(replay, 31, 36, MANY)

    from rlblocks.experiments import load_experiment, run

    for version in 1, 2:
        study = Path(__file__).parents[1] / f"experiments/format_{version}/study.toml"
        with tempfile.TemporaryDirectory() as out:
            results = run(load_experiment(study), out, workers=1, progress=False)
            shutil.copy(Path(out, "results.json"), FILES / f"results_{version}.json")
        store_pickle(f"results_{version}", results)
        yield f"results {version}", others.seen_of_results(results)


if __name__ == "__main__":
    FILES.mkdir()  # which refuses to write over what is frozen
    for write in buffers, blocks, the_others:
        write()
