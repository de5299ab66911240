"""On a real cluster of two nodes. Actors take seconds to start, so the tests share their sets."""

import asyncio
import copy
import os
import shutil
import signal
import tempfile
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import torch

from rlblocks import (
    Batch,
    Buffer,
    CheckpointError,
    MixedSampler,
    PrioritizedSampler,
    Ragged,
    SurprisePriority,
    TimeFields,
    UniformSampler,
    prefetch,
    presets,
)
from rlblocks.mix import Mix

ray = pytest.importorskip("ray")

from ray.cluster_utils import Cluster  # noqa: E402

from rlblocks.distributed import Failure, Shards, ShardWarning, connect  # noqa: E402
from rlblocks.distributed.cluster import only_this_machine  # noqa: E402
from rlblocks.distributed.coordinator import Coordinator  # noqa: E402
from rlblocks.distributed.writer import _episode_ends  # noqa: E402


@pytest.fixture(scope="module")
def cluster():
    # A short folder, as Ray's sockets lie in it.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
        only_this_machine(),
    ):
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_worker_niceness", "0")  # or actors starve on a busy machine
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        nodes = Cluster(enable_token_auth=False)
        try:
            checks = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
            nodes.add_node(include_dashboard=False, no_monitor=True, _system_config=checks)
            nodes.add_node()
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture(scope="module")
def barrier(tmp_path_factory):
    """While this file exists, a dead shard cannot come back."""
    return tmp_path_factory.mktemp("barrier") / "closed"


@pytest.fixture(scope="module")
def original(cluster, barrier, tmp_path_factory):
    def factory(shard):
        while barrier.exists():
            time.sleep(0.05)
        sampler = PrioritizedSampler("surprise", alpha=0.5, beta=0.7, eps=0, normalize="buffer")
        return Buffer(40, priorities={"surprise": SurprisePriority()}, sampler=sampler, seed=shard)

    with Shards(factory, 3, address=cluster.address, seed=0) as shards:
        empty = tmp_path_factory.mktemp("empty")
        shards.save(empty)
        yield shards, empty


@pytest.fixture
def shards(original, barrier):
    """Three empty prioritized shards of 40 rows."""
    barrier.unlink(missing_ok=True)
    shards = copy.copy(original[0])
    shards.load(original[1])
    with warnings.catch_warnings(action="ignore"):
        len(shards)  # hears of earlier tests' failures
    return shards


def inside(actor, function):
    return ray.get(actor.__ray_call__.remote(function))


def node_of(actor):
    return inside(actor, lambda _: ray.get_runtime_context().get_node_id())


def kill(actor):
    os.kill(inside(actor, lambda _: os.getpid()), signal.SIGKILL)


def until(condition):
    end = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


def by_x(batch, name):
    return dict(zip(batch.x.tolist(), batch[name].tolist(), strict=True))


def test_it_joins_the_cluster_and_uses_both_nodes(shards, cluster):
    nodes = {node_of(a) for a in shards.actors}
    assert nodes == {node["NodeID"] for node in ray.nodes()}
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
    home = node_of(shards._coordinator)
    assert home == cluster.head_node.node_id
    connect(cluster.address)
    with pytest.raises(ValueError, match="is connected to"):
        connect("local")


def test_rows_dealt_out_in_turn_leave_the_newest(shards):
    ids = torch.cat([shards.extend({"x": x}) for x in torch.arange(200).split(7)])
    held = shards.contents()
    assert sorted(held.x.tolist()) == list(range(80, 200))
    assert torch.equal(held.ids, ids[held.x])
    assert len(ids.unique()) == 200


def test_fields_of_every_kind_make_the_round_trip(shards):
    half = torch.tensor([[1.5], [2.5], [3.5]], dtype=torch.bfloat16)
    rows = {"x": [0, 1, 2], "obs": {"pair": (np.eye(3, dtype=np.uint8), half)}}
    assert shards.extend(rows, mask=[True, False, True])[1] == -1
    shards.add({"x": 7, "obs": {"pair": (np.full(3, 7, np.uint8), half[1])}})
    held = shards.contents()
    assert held.x.tolist() == [0, 2, 7]
    assert held.obs["pair"][0].tolist() == [[1, 0, 0], [0, 0, 1], [7, 7, 7]]
    assert torch.equal(held.obs["pair"][1], half[[0, 2, 1]])
    assert shards.sample(5).obs["pair"][0].dtype == torch.uint8


@pytest.mark.parametrize("beta", [0.7, 1.0])
def test_probabilities_and_weights_are_those_of_one_buffer(shards, beta):
    """The shards' masses are 0.6, 75 and 1000, in 30, 5 and 1 rows."""
    mass = torch.tensor([0.02] * 30 + [5, 10, 15, 20, 25, 1000], dtype=torch.float64)
    shards.extend({"x": torch.arange(36)}, [0] * 30 + [1] * 5 + [2])
    held = shards.contents()
    shards.update_items(held.ids, {"surprise": mass[held.x] ** 2})
    if beta != 0.7:
        shards.set_sampler(beta=beta)
    chance = mass / mass.sum()
    weights = (36 * chance) ** -beta
    for batch in shards.sample(1), shards.sample(200_000):
        torch.testing.assert_close(batch.weights, (weights / weights.max())[batch.x].float())
    # Stratified draws miss a row's expected count by less than 2, and its shard's by less than 1.
    assert ((batch.x.bincount() - 200_000 * chance).abs() < 3).all()


def test_any_part_of_a_batch_is_a_fair_sample(shards):
    shards.extend({"x": torch.arange(90)}, torch.arange(90) // 30)
    for half in shards.sample(4000).x.float().split(2000):
        assert half.mean() == pytest.approx(44.5, abs=3)


def test_updates_are_routed_and_stale_ids_skipped(shards):
    ids = shards.extend({"x": torch.arange(6)})
    shards.extend({"x": torch.arange(100, 139)}, 0)  # pushes out row 0
    values = torch.tensor([10.0, 11, 12, 13, 14, 15, 16, 17], requires_grad=True)
    shards.update_items([*ids.tolist(), -1, int(ids[1])], {"surprise": values[:, None]})
    expected = {1: 17, 2: 12, 3: 13, 4: 14, 5: 15} | dict.fromkeys(range(100, 139), 1)
    assert by_x(shards.contents(), "surprise") == expected


def test_refused_calls_change_nothing(shards):
    ids = shards.extend({"x": [0, 1]})
    for call, error, message in [
        (lambda: shards.update_items(ids, {"surprise": [5, -1]}), ValueError, "not negative"),
        (lambda: shards.update_items(ids, {"suprise": [5, 5]}), ValueError, "did you mean"),
        (lambda: shards.update_items(ids, {"surprise": [5]}), ValueError, "must have shape"),
        (lambda: shards.extend({"x": [[1, 2]]}, 2), ValueError, "'x'"),  # to the empty shard
        (lambda: shards.extend({"x": [1, 2], "y": [1]}), ValueError, "'y' must have 2 rows"),
        (lambda: shards.extend({"x": 1}), ValueError, "use add"),
        (lambda: shards.extend([1]), TypeError, "must map names"),
        (lambda: shards.extend({"x": [1]}, -1), ValueError, "not be negative"),
        (lambda: shards.extend({"x": [1]}, [0, 1]), ValueError, "streams must be"),
        (lambda: shards.extend({"x": [1]}, mask=[1]), ValueError, "mask must be bool"),
        (lambda: shards.set_sampler(beta=-1), ValueError, "beta"),
        (lambda: shards.set_sampler(betta=1), AttributeError, "no setting 'betta'"),
        (lambda: setattr(shards, "beta", 1), AttributeError, "set_sampler"),
        (lambda: setattr(shards, "min_size", 1), AttributeError, "when you build"),
        (lambda: shards.sample(0), ValueError, "batch_size"),
        (lambda: shards.get(ids), NotImplementedError, "get: .* contents"),
        (lambda: shards.remove(ids), NotImplementedError, "remove: .* update_items"),
        (lambda: shards.sample(1, sampler=len), NotImplementedError, "sampler=: .* factory"),
        (lambda: shards.sample(1, readers=[]), NotImplementedError, "readers=: .* factory"),
        (lambda: shards.sample(1, batches=2), NotImplementedError, "batches=: call sample"),
        (lambda: shards.update_items(ids, {"x": [5, 5]}, "add"), NotImplementedError, "combine"),
        (lambda: Shards(presets.fifo(1), 2), TypeError, "factory must be a function"),
        (lambda: Shards(presets.fifo, 0), ValueError, "count"),
        (lambda: Shards(presets.fifo, 1, samples_per_insert=0), ValueError, "above 0"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert by_x(shards.contents(), "surprise") == {0: 1, 1: 1}


def test_a_write_that_only_some_shards_refuse_says_so(shards):
    with pytest.raises(ValueError, match=r"Shards \[0\] kept their rows"):
        shards.extend({"x": [0, 1], "surprise": [1, float("nan")]}, [0, 1])
    assert shards.sizes() == [1, 0, 0]


def test_writes_in_flight_are_bounded(shards, tmp_path):
    gate, x = tmp_path / "gate", np.zeros(1, np.int64)
    shards.extend({"x": x}, 0)

    def stall(_):
        while not gate.exists():
            time.sleep(0.01)

    shards.actors[0].__ray_call__.remote(stall)
    shards.timeout = 0.2
    try:
        for _ in range(4):
            x += 1  # a sent array may be reused at once
            shards.send({"x": x}, 0)
        with pytest.raises(TimeoutError, match="earlier writes"):
            shards.send({"x": [99]}, 0)
    finally:
        gate.touch()
    shards.timeout = 60
    shards.flush()
    assert shards.contents().x.tolist() == [0, 1, 2, 3, 4]
    shards.send({"x": [0.5]})
    with pytest.raises(ValueError, match="earlier send was refused"):
        shards.flush()


def test_prefetching_and_mixing(shards):
    shards.extend({"x": torch.arange(6)})
    local = presets.fifo(1)
    local.add({"x": 50})
    mix = Mix([shards, local], [6, 1], seed=0)
    with prefetch(lambda: mix.sample(7)) as batches:
        batch = next(batches)
        mix.update_items(batch.ids, {"surprise": batch.x + 2.0})
    drawn = {x: x + 2 for x in batch.x[:6].tolist()}
    assert by_x(shards.contents(), "surprise") == dict.fromkeys(range(6), 1) | drawn


def test_a_loaded_set_goes_on_as_the_saved_one(shards, tmp_path):
    shards.extend({"x": [-1]})
    shards.save(tmp_path)
    ids = shards.extend({"x": torch.arange(50), "surprise": torch.arange(1.0, 51)})
    shards.set_sampler(alpha=1)
    shards.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 4  # the first save's files are gone
    saved, twin = shards.contents(), copy.deepcopy(shards)
    expected = shards.sample(32)
    shards.extend({"x": torch.arange(100, 300)})
    shards.set_sampler(alpha=0)
    shards.load(tmp_path)
    shards.update_items(ids, {"surprise": torch.full((50,), 99)})
    assert by_x(shards.contents(), "surprise") == by_x(saved, "surprise")
    batch = twin.sample(32)
    assert torch.equal(batch.x, expected.x)
    assert torch.equal(batch.weights, expected.weights)


def test_a_set_loads_whole_or_not_at_all(shards, tmp_path):
    shards.extend({"x": torch.arange(6)})
    shards.save(tmp_path)
    shards.extend({"x": torch.arange(6)})
    (file,) = tmp_path.glob("shard-2-*")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(CheckpointError):
        shards.load(tmp_path)
    file.unlink()
    with pytest.raises(CheckpointError, match="cannot find its part"):
        shards.load(tmp_path)
    assert shards.sizes() == [4, 4, 4]


def test_a_killed_shard_returns_from_its_checkpoint(shards, barrier, tmp_path):
    kept = shards.extend({"x": torch.arange(9)})
    shards.save(tmp_path)
    lost = shards.extend({"x": torch.arange(10, 15)}, 1)
    shards.set_sampler(beta=0.25)
    earlier = len(shards.failures())
    until(lambda: inside(shards._coordinator, lambda self: self._records[1].written) == 8)
    barrier.touch()
    kill(shards.actors[1])

    with pytest.warns(ShardWarning, match="shard 1 is down: 1 rows were lost"):
        assert shards.extend({"x": [20, 21]}, [0, 1]).ge(0).tolist() == [True, False]
    with pytest.warns(ShardWarning, match="shard 1 is down; going on"):
        batch = shards.sample(70)
    assert set(batch.x.tolist()) == {0, 3, 6, 20, 2, 5, 8}
    shards.update_items(kept, {"surprise": torch.ones(9)})
    with pytest.raises(ConnectionError, match="shard 1 is down"):
        shards.save(tmp_path)

    barrier.unlink()
    new = shards.extend({"x": torch.arange(30, 35)}, 1)  # waits, then takes the lost rows' slots
    with pytest.warns(ShardWarning, match="at least 5 rows"):
        assert shards.sizes() == [4, 8, 3]
    assert shards.failures()[earlier:] == [Failure(1, 5, str(*tmp_path.glob("shard-1-*")))]
    assert not torch.isin(new, torch.cat([kept, lost])).any()
    shards.update_items(lost, {"surprise": torch.full((5,), 99)})
    shards.update_items(new[:1], {"surprise": [4]})
    held = by_x(shards.contents(), "surprise")
    assert held == dict.fromkeys([*range(9), 20, 31, 32, 33, 34], 1) | {30: 4}
    assert inside(shards.actors[1], lambda self: self._buffer.sampler.beta) == 0.25


def test_a_coordinator_that_dies_together_with_a_shard_forgets_nothing(shards, cluster, tmp_path):
    # One on the head node, as the last test needs the other node's shards to stay there.
    victim = [node_of(actor) for actor in shards.actors].index(cluster.head_node.node_id)
    kept = shards.extend({"x": torch.arange(9)})
    shards.save(tmp_path)
    lost = shards.extend({"x": torch.arange(10, 15)}, victim)
    shards.set_sampler(beta=0.25)
    earlier = shards.failures()
    until(
        lambda: inside(
            shards._coordinator,
            lambda self: self._records[victim].written == 8 and not self._write_is_due,
        )
    )
    kill(shards._coordinator)
    kill(shards.actors[victim])
    shards.timeout = 120
    assert shards.failures()[: len(earlier)] == earlier  # waits for its return

    with pytest.warns(ShardWarning):
        until(lambda: shards.sizes() == [3, 3, 3])
    checkpoint = str(*tmp_path.glob(f"shard-{victim}-*"))
    assert shards.failures() == [*earlier, Failure(victim, 5, checkpoint)]
    new = shards.extend({"x": torch.arange(30, 45)})
    assert not torch.isin(new, torch.cat([kept, lost])).any()
    assert inside(shards.actors[victim], lambda self: self._buffer.sampler.beta) == 0.25
    shards.save(tmp_path)
    shards.load(tmp_path)
    assert not torch.isin(shards.contents().ids, torch.cat([kept, lost, new])).any()


def test_a_repeated_call_counts_once_and_lost_records_stop_the_coordinator(tmp_path, monkeypatch):
    context = types.SimpleNamespace(was_current_actor_reconstructed=False)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)

    def after_a_restart(method, *arguments):
        coordinator = Coordinator(tmp_path / "kept", 1, 1, None, 0)
        context.was_current_actor_reconstructed = True
        return asyncio.run(getattr(coordinator, method)(*arguments))

    after_a_restart("begin", 0, False, "first")
    after_a_restart("reserve", 0, 1, 500)
    for _ in range(2):
        record, _ = after_a_restart("begin", 0, False, "second")
        assert (record.life, record.reserved) == (2, 500)
    assert after_a_restart("failures") == [Failure(0, 0, None)]
    shutil.rmtree(tmp_path / "kept")
    with pytest.raises(RuntimeError, match="start new Shards"):
        after_a_restart("begin", 0, False, "third")


@pytest.mark.parametrize(
    "death",
    [
        ray.exceptions.OutOfMemoryError("the node is low on memory"),
        ray.exceptions.NodeDiedError("its node is gone"),
        ray.exceptions.ObjectLostError("ab", b"", ""),
    ],
    ids=lambda error: type(error).__name__,
)
def test_each_of_rays_errors_for_a_death_counts_as_one(shards, death, monkeypatch):
    shards.extend({"x": torch.arange(6)})
    shards.sample(1)  # the first has a round of calls more
    get, verdicts = ray.get, []

    def dying_get(*arguments, **options):
        answer = get(*arguments, **options)
        if verdicts and verdicts.pop(0):
            raise death
        return answer

    monkeypatch.setattr(ray, "get", dying_get)
    verdicts += [True, True]
    assert isinstance(shards.failures(), list) and not verdicts
    verdicts += [False, True]
    with pytest.warns(ShardWarning, match="shard 1 is down; going on"):
        assert set(shards.sample(8).x.tolist()) == {0, 3, 2, 5}
    verdicts += [True]
    with pytest.warns(ShardWarning, match="shard 2 is down: 1 rows were lost"):
        assert shards.extend({"x": [7]}, 2).tolist() == [-1]


def test_shards_that_the_first_release_saved_load(shards):
    """It was given `x` from 0 to 49 with `surprise=x + 1`, and gave out ids up to 169."""
    shards.load(Path(__file__).with_name("saved_by_0_1_0"))
    held = shards.contents()
    assert held.x.tolist() == [x for shard in range(3) for x in range(shard, 50, 3)]
    assert torch.equal(held.surprise, held.x + 1.0)
    assert held.ids.min() > 169
    batch = shards.sample(64)
    torch.testing.assert_close(batch.weights, (batch.x + 1.0) ** -0.35)
    assert copy.copy(shards).extend({"x": [50]}) not in held.ids
    assert len(shards) == 51


def steps(stream, start, stop):
    t = np.arange(start, stop)
    return {"x": 1000 * stream + t, "terminated": t < 0, "truncated": t < 0}


def test_slices_from_collectors_in_two_processes(cluster, original, tmp_path):
    def factory(shard):
        return presets.prioritized_slices(400, 3, alpha=1, beta=1, eps=0, burn_in=1, seed=shard)

    @ray.remote(num_cpus=0)
    def collect(shards, streams):
        with shards:
            for t in range(20):
                x = 1000 * np.array(streams) + t
                shards.send({"x": x, "terminated": x < 0, "truncated": x < 0}, streams)

    def starts():
        batch = shards.sample(2000)
        assert (batch.x[:, 1:].diff() == 1).all()
        return set(batch.x[:, 1].tolist())

    with Shards(factory, 2, address=cluster.address, seed=0) as shards:
        collector = collect.remote(shards, [1, 2])
        for t in range(20):
            shards.extend(steps(0, t, t + 1), 0)
        ray.get(collector)
        assert shards.sizes() == [40, 20]
        expected = {1000 * stream + t for stream in range(3) for t in range(18)}
        assert starts() == expected

        # No slice crosses a cut, a refused send, a write that went missing, or a load.
        shards.end_episode(2)
        shards.extend(steps(2, 50, 53), 2)
        shards.extend(steps(0, 20, 21), 0)
        shards.send(steps(1, 20, 21) | {"x": [0.5]}, 1)
        with pytest.raises(ValueError, match="cannot hold"):
            shards.flush()
        shards.extend(steps(1, 21, 24), 1)
        shards._writer._numbers[1] += 1
        shards.extend(steps(1, 30, 33), 1)
        shards.save(tmp_path)
        shards.load(tmp_path)
        shards.extend(steps(0, 60, 63))
        assert starts() == expected | {2050, 18, 1021, 1030, 60}

        held = shards.contents()
        shards.update_items(held.ids, {"surprise": held.x + 1.0})
        batch = shards.sample(64)
        first = batch.x[:, 1] + 1.0
        torch.testing.assert_close(batch.weights, first.min() / first)
        shards.update_items(batch.ids[-1:], {"surprise": [0.5]})
        held = shards.contents()
        assert torch.equal(held.x[held.surprise == 0.5], batch.x[-1, 1:2])

        with pytest.raises(ValueError, match="must pass streams="):
            copy.copy(shards).extend(steps(0, 0, 1))
        with pytest.raises(CheckpointError, match="holds 3 shards, not 2"):
            shards.load(original[1])
    with pytest.raises(ValueError, match="closed"):
        shards.sample(1)


@pytest.fixture(scope="class")
def with_own_sampler(cluster, tmp_path_factory):
    class Switch:
        rule = None

        def __call__(self, batch_size, table):
            return self.rule(batch_size, table)

    def factory(shard):
        return Buffer(8, priorities={"surprise": SurprisePriority()}, sampler=Switch(), seed=shard)

    with Shards(factory, 2, address=cluster.address, seed=0) as shards:
        shards.save(empty := tmp_path_factory.mktemp("empty"))

        def holding(rule, priorities=(1.0, 1, 1, 9), homes=(0, 0, 1, 1)):
            shards.load(empty)
            shards.set_sampler(rule=rule)
            rows = {"x": torch.arange(len(homes)), "surprise": torch.tensor(priorities)}
            shards.extend(rows, list(homes))
            return shards

        yield holding


def shares_of(batch, weighted=False):
    counts = batch.x.bincount(batch.weights if weighted else None)
    return (counts / counts.sum()).tolist()


class TestOwnSamplers:
    """A class, so that their shards are gone before a node is taken away."""

    @pytest.mark.parametrize(
        "priorities, homes",
        [
            ((1.0, 1, 1, 9), (0, 0, 1, 1)),
            ((1.0, 1, 9, 9), (0, 0, 1, 1)),
            ((50.0, 1, 2, 3), (0, 1, 1, 1)),
            ((1.0, 2, 3, 4), (1, 1, 1, 1)),
        ],
    )
    def test_the_readmes_sampler_draws_and_weighs_as_on_one_buffer(
        self, with_own_sampler, priorities, homes
    ):
        def by_surprise(batch_size, table):
            mass = table.weighted("surprise", alpha=0.6, eps=1e-6)
            slots = mass.draw(batch_size)
            weights = mass.probabilities(slots) ** -0.4
            return slots, weights / weights.max()

        shards, mass = (
            with_own_sampler(by_surprise, priorities, homes),
            torch.tensor(priorities) ** 0.6,
        )
        for size in (3, 1, 20_000):
            batch = shards.sample(size)
            weights = mass[batch.x] ** -0.4
            torch.testing.assert_close(batch.weights, weights / weights.max())
        assert shares_of(batch) == pytest.approx((mass / mass.sum()).tolist(), abs=0.015)
        shards.update_items(batch.ids[:9], {"surprise": batch.x[:9] + 100})
        assert by_x(shards.contents(), "surprise")[int(batch.x[0])] == batch.x[0] + 100

    @pytest.mark.parametrize("priorities", [(0.0, 0, 1, 3), (0.0, 0, 0, 0)])
    def test_a_sampler_may_look_up_what_it_drew(self, with_own_sampler, priorities):
        def unscaled(batch_size, table):
            mass, slots = table.weighted("surprise"), table.random_slots(batch_size)
            known = table["surprise"][slots] + 10 * table.rows(slots, "x")["x"] + 100 * mass.total
            return slots, known + 1000 * len(table) * mass.probabilities(slots)

        batch = with_own_sampler(unscaled, priorities, (0, 1, 1, 1)).sample(4000)
        own, total = torch.tensor(priorities)[batch.x], sum(priorities)
        chances = own / total if total else 0.25
        torch.testing.assert_close(batch.weights, own + 10 * batch.x + 100 * total + 4000 * chances)
        assert shares_of(batch) == pytest.approx([0.25] * 4, abs=0.03)

    def test_each_part_of_a_mixed_sampler_spans_the_shards(self, with_own_sampler):
        prioritized = PrioritizedSampler("surprise", alpha=1, beta=1, eps=0)
        shards = with_own_sampler(MixedSampler([UniformSampler(), prioritized]))
        batch = shards.sample(20_001)
        assert shares_of(batch[:10_000]) == pytest.approx([0.25] * 4, abs=0.02)
        assert shares_of(batch[10_001:]) == pytest.approx([1 / 12] * 3 + [0.75], abs=0.01)
        assert shares_of(batch, weighted=True) == pytest.approx([0.25] * 4, abs=0.02)
        assert repr(shards) == "Shards(2)"

    def test_a_sampler_with_state_runs_once_a_batch(self, with_own_sampler):
        calls = []

        def counting(batch_size, table):
            calls.append(None)
            return table.random_slots(batch_size), torch.full([batch_size], len(calls))

        shards = with_own_sampler(counting)
        assert torch.cat([shards.sample(1).weights for _ in range(4)]).diff().tolist() == [1, 1, 1]

    @pytest.mark.parametrize("size, batches", [(8000, 1), (2, 100)])
    def test_weights_that_were_scaled_within_a_shard_get_one_scale(
        self, with_own_sampler, size, batches
    ):
        def by_whole_column(batch_size, table):
            mass = table["surprise"] * table.drawable
            slots = torch.searchsorted(mass.cumsum(0), table.random(batch_size) * mass.sum())
            return slots, mass[slots].min() / mass[slots]

        shards = with_own_sampler(by_whole_column)
        drawn = [shards.sample(size) for _ in range(batches)]
        x, weights = (
            torch.cat([getattr(each, name) for each in drawn]) for name in ("x", "weights")
        )
        # Each shard draws half: row 0 with a chance of 0.25, and row 3 with one of 0.45.
        ratio = weights[x == 3].mean() / weights[x == 0].mean()
        assert ratio == pytest.approx(0.25 / 0.45, abs=0.05)
        assert weights.max() <= 1 + 1e-6
        assert "sampling within each shard: AttributeError" in repr(shards)

    def test_a_samplers_own_fault_is_raised(self, with_own_sampler):
        shards = with_own_sampler(lambda size, table: (table.weighted("suprise").draw(size), None))
        with pytest.raises(ValueError, match="suprise"):
            shards.sample(2)
        assert repr(shards) == "Shards(2)"


def test_flags_in_a_dict_end_an_episode_together():
    flags = {"done": {"left": np.array([1, 1, 0]), "right": np.array([0, 1, 0])}}
    assert _episode_ends(flags, ["done"], 3).tolist() == [False, True, False]


def test_episodes_without_streams_are_spread(cluster, tmp_path):
    """Step `x` leads to `x + 1`, and episode e has the steps from `100 * e` on."""
    time_fields = TimeFields(terminated="done", truncated=None)

    def factory(shard):
        return presets.fifo(400, n_step=3, gamma=1, time_fields=time_fields, seed=shard)

    def episodes(lengths, first=0):
        x = np.concatenate([100 * e + np.arange(n) for e, n in enumerate(lengths, first)])
        done = np.r_[np.diff(x) != 1, True]
        return {"obs": x, "next_obs": x + 1, "reward": np.ones(len(x)), "done": done}

    def part(rows, index):
        return {name: values[index] for name, values in rows.items()}

    def assert_whole(lengths):
        batch = shards.sample(4000)
        assert len(batch.obs.unique()) == sum(lengths)
        left = torch.tensor(lengths)[batch.obs // 100] - batch.obs % 100
        assert torch.equal(batch.reward.long(), left.clamp(max=3))
        assert torch.equal(batch.next_obs, batch.obs + left.clamp(max=3))

    with Shards(factory, 2, address=cluster.address, seed=0) as shards:
        shards.save(tmp_path)
        assert (shards.capacity, shards.readers, repr(shards.eviction)) == (800, (), "FIFO()")
        lengths = [20, 2] * 4  # which taking turns would not even out
        rows = episodes(lengths)
        ids = shards.extend(rows)
        assert shards.sizes() == [44, 44]
        held = shards.contents()
        assert set(zip(held.ids.tolist(), held.obs.tolist(), strict=True)) == set(
            zip(ids.tolist(), rows["obs"].tolist(), strict=True)
        )
        assert_whole(lengths)

        # In pieces, beside another stream, and past a write that is refused.
        shards.load(tmp_path)
        other = episodes([13], len(lengths))
        for number, start in enumerate(range(0, 88, 7)):
            piece = part(rows, slice(start, start + 7))
            if number == 2:
                with pytest.raises(ValueError, match="'obs'"):
                    shards.extend(piece | {"obs": piece["obs"] + 0.5, "done": piece["obs"] == 19})
            shards.send(piece)
            shards.extend(part(other, slice(number, number + 1)), 1)
        assert shards.sizes() == [44, 57]
        assert_whole([*lengths, 13])

        # Episodes that only a call ends.
        shards.load(tmp_path)
        for e in range(2):
            shards.extend(episodes([5], e) | {"done": np.zeros(5, bool)})
            shards.end_episode()
        source = factory(0)
        source.extend(episodes([5], 2) | {"done": np.zeros(5, bool)})
        source.end_episode()
        shards.extend(next(source.episodes()))
        assert shards.sizes() == [10, 5]
        assert_whole([5, 5, 5])


def test_a_users_own_buffer_under_a_rate_limit(cluster):
    class Own:
        """A row's id is its `x`."""

        def __init__(self, shard):
            self.rows = {}

        def __len__(self):
            return len(self.rows)

        def extend(self, rows):
            self.rows |= dict.fromkeys(rows["x"], 0)
            return rows["x"]

        def sample(self, batch_size):
            ids = np.resize(list(self.rows), batch_size)
            y = np.array([self.rows[i] for i in ids])
            return Batch({"x": ids, "y": y}, ids, np.ones(batch_size))

        def update_items(self, ids, values):
            self.rows |= dict(zip(ids.tolist(), values["y"], strict=True))

    connect(cluster.address)
    with Shards(Own, 2, min_size=10, samples_per_insert=2, slack=4, timeout=0.2, seed=0) as shards:
        shards.extend({"x": list(range(9))})
        assert not shards.can_sample(1)
        with pytest.raises(TimeoutError, match=r"10 drawable rows \(min_size\); there are 9"):
            shards.sample(1)
        shards.extend({"x": [9, 10, 11, 12]})  # learners are now owed 6 rows
        with pytest.raises(TimeoutError, match="learners to catch up"):
            shards.extend({"x": [13]})
        assert sorted(shards.sample(13).x.tolist()) == list(range(13))  # uniform; they owe 7
        with pytest.raises(TimeoutError, match="collectors to catch up"):
            shards.sample(1)

        # The balance outlives the coordinator, and a call that waits there is made again.
        shards.timeout = 120
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(shards.sample, 1)
            assert not wait([waiting], 0.2).done
            until(lambda: not inside(shards._coordinator, lambda self: self._write_is_due))
            kill(shards._coordinator)
            assert shards.failures() == []
            assert not wait([waiting], 0.2).done
            shards.extend({"x": [13, 14]})
            assert len(waiting.result()) == 1

        writes = (shards.extend({"x": [x]}) for x in range(15, 63))
        collector = threading.Thread(target=list, args=[writes])
        collector.start()
        sampled = 14
        while sampled < 104:
            sampled += len(shards.sample(3))
            assert abs(2 * (len(shards) - 10) - sampled) <= 4 + 3 + 2  # the slack and a call each
        collector.join()

        # 10^12 arrivals that all took the same slot of a million.
        shards.sample(3)
        ids = shards.extend({"x": [10**18, 10**18 + 1]})
        shards.update_items([*ids.tolist(), -1], {"y": [7, 8, 9]})
        held = by_x(shards.sample(65), "y")
        assert held == dict.fromkeys(range(63), 0) | {10**18: 7, 10**18 + 1: 8}
        with pytest.raises(OverflowError, match="used up its ids"):
            shards.extend({"x": [2**62]})
        assert shards._folder.exists()
    assert not shards._folder.exists()


def test_only_the_rows_that_a_mix_keeps_count_against_the_rate_limit(shards):
    shards.extend({"x": torch.arange(6)})
    local, admitted = presets.fifo(1), []
    local.add({"x": 50})
    admit = types.SimpleNamespace(remote=lambda rows, _: admitted.append(rows) or ray.put(True))
    shards._limiter = types.SimpleNamespace(admit_sample=admit)
    assert len(Mix([shards, local]).sample(8)) == 8
    assert admitted == [4]


def test_a_factory_s_error_is_raised_as_it_is(cluster):
    with pytest.raises(ValueError, match="capacity must be a positive integer"):
        Shards(presets.fifo, 1, address=cluster.address)


def test_shards_of_a_lost_node_return_on_the_other(shards, cluster, tmp_path):
    """Last, as it takes the second node away. One of its shards has lost its checkpoint too."""
    (node,) = cluster.worker_nodes
    nodes = [node_of(a) for a in shards.actors]
    doomed = [i for i in range(3) if nodes[i] == node.node_id]
    shards.extend({"x": torch.arange(9)})
    shards.save(tmp_path)
    next(tmp_path.glob(f"shard-{doomed[0]}-*")).unlink()
    earlier = len(shards.failures())
    cluster.remove_node(node, allow_graceful=False)

    def recovered():
        assert len(shards.sample(4)) == 4
        return len(shards.failures()) == earlier + len(doomed) and None not in shards.sizes()

    with pytest.warns(ShardWarning) as caught:
        until(recovered)
    assert any("empty, as its checkpoint cannot be read" in str(w.message) for w in caught)
    assert shards.sizes() == [0 if i == doomed[0] else 3 for i in range(3)]


def test_ragged_rows_are_padded_over_all_shards(cluster, tmp_path):
    def factory(shard):
        fields = {"tokens": Ragged(torch.int32, fill=-1)}
        return presets.prioritized(20, fields=fields, seed=shard)

    def assert_right(batch):
        rows = [[k] * k for k in batch.k.tolist()]
        longest = max(map(len, rows))
        assert batch.tokens.tolist() == [row + [-1] * (longest - len(row)) for row in rows]
        assert batch.tokens_length.equal(batch.k)

    with Shards(factory, 2, address=cluster.address, seed=0) as shards:
        shards.extend({"k": [0, 5, 2], "tokens": [[], torch.full([5], 5), np.full(2, 2)]})
        shards.add({"k": 3, "tokens": [3, 3, 3]})
        shards.save(tmp_path)
        held = shards.contents()
        shards.update_items(held.ids[:2], {"k": [1, 7], "tokens": [[1], [7] * 7]})
        assert sorted(shards.contents().k.tolist()) == [1, 3, 5, 7]
        for batch in shards.contents(), shards.sample(50), Mix([shards, shards]).sample(8):
            assert_right(batch)
        shards.load(tmp_path)
        assert shards.contents().tokens.equal(held.tokens)
