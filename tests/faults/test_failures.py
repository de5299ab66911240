"""A failure at any point of a call leaves the buffer as before or as after, usable and savable.

What fails is an allocation by torch or numpy, a user's block, or a conversion of a user's value:
once, or from then on until the call ends. Each place within a change is tried in one of those
ways, and a fifth of the other places. With RLBLOCKS_THOROUGH=1 all are tried in both, on each back
end, over every preset and join.
"""

import contextlib
import copy
import functools
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import rlblocks as rl
from tests.checkpoints.raw import same
from tests.faults import cases
from tests.faults.cases import KINDS, SWEPT_BACKENDS, THOROUGH, outlook

PACKAGE = str(Path(rl.__file__).parent)
NUMPY_ALLOCATORS = ("empty", "zeros", "full", "array", "fromiter", "concatenate", "logical_or")
CHANGES = {"_write_rows", "_update_rows", "_remove_rows", "_empty", "_overwrite", "_reindex"}
FEW = KINDS if THOROUGH else KINDS[2:3]  # for the calls that have the most places
pytestmark = pytest.mark.filterwarnings("ignore:a step's 'obs' is not")  # a lost call leaves a hole


class Failures(TorchDispatchMode):
    """Notes each point that can fail, and fails those from `first` to `last`."""

    active = None

    def __init__(self, first=math.inf, last=math.inf):
        super().__init__()
        self.first, self.last, self.places = first, last, []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if allocates(operation):
            may_fail()
        return operation(*arguments, **options or {})

    @contextlib.contextmanager
    def injected(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in NUMPY_ALLOCATORS:
                patch.setattr(np, name, failing(getattr(np, name)))
            patch.setattr(Failures, "active", self)
            with self:
                yield self


@functools.cache
def allocates(operation):
    returns = operation._schema.returns
    return any(each.alias_info is None and "Tensor" in str(each.type) for each in returns)


def may_fail():
    failures, frame, place = Failures.active, sys._getframe(), []
    if failures is None:
        return
    while frame:  # the innermost lines, and the change that they are part of
        name, caller = frame.f_code.co_name, frame.f_back and frame.f_back.f_code.co_name
        telling = len(place) < 2 + THOROUGH or caller in ("_commit", "_alone")
        if telling and frame.f_code.co_filename.startswith(PACKAGE):
            place.append((name, frame.f_lineno))
        frame = frame.f_back
    failures.places.append(tuple(place))
    if failures.first <= len(failures.places) - 1 <= failures.last:
        raise MemoryError("injected")


def failing(function):
    def call(*arguments, **options):
        may_fail()
        return function(*arguments, **options)

    return call


def scribble(arguments):
    """The caller goes on to use its arrays for something else."""
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, np.ndarray | torch.Tensor) and leaf.ndim:
            leaf[...] = 1
        elif isinstance(leaf, Lazy):
            scribble(leaf.values)


def sweep(fresh, look, call, arguments, covered, path, convert=None):
    """Yields what went wrong at each point that is not yet `covered`."""

    def given():
        return tree_map_only(np.ndarray, convert or (lambda x: x), copy.deepcopy(arguments))

    call(fresh(), *given())  # fills the caches, so that each later call runs the same way
    before, done, own = look(fresh()), fresh(), given()
    with Failures().injected() as dry_run:
        call(done, *own)
    after = look(done)
    moments = {place: at for at, place in enumerate(dry_run.places) if place not in covered}
    covered.update(moments)
    for place, moment in moments.items():
        if not THOROUGH and moment % 5 and not {name for name, _ in place} & CHANGES:
            continue
        for last in [moment, math.inf] if THOROUGH else [math.inf if moment % 3 else moment]:
            buffer, own = fresh(), given()
            try:
                with Failures(moment, last).injected():
                    call(buffer, *own)
                allowed = [after]
            except (MemoryError, rl.CheckpointError):  # the second quotes a block's error
                allowed = [before, after]
            scribble(own)
            if hasattr(buffer, "save") and last != moment:
                buffer.save(path)
            got = look(buffer)
            if not any(same(got, each) for each in allowed):
                yield f"{'once' if last == moment else 'lasting'} at {place}"


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.mark.parametrize("backend", SWEPT_BACKENDS)
def test_an_allocation_fails(backend, tmp_path):
    covered, wrong = set(), []
    for kind in KINDS:
        buffer = cases.started(kind, backend=backend)
        calls = cases.calls(kind, buffer, tmp_path)
        for name, (call, *arguments) in [("first extend", calls["extend"]), *calls.items()]:
            if name in ("copy", "describe", "contents", "load a larger") and kind not in FEW:
                continue

            def fresh(kind=kind, buffer=buffer, name=name):
                first = name == "first extend"
                return cases.build(kind, backend=backend) if first else copy.deepcopy(buffer)

            def look(buffer, kind=kind):
                return outlook(kind, buffer)

            given = arguments if "load" in name else cases.as_tensors(arguments)
            found = sweep(fresh, look, call, given, covered, tmp_path / "rescued.ckpt")
            wrong += [f"{kind}, {name}, {problem}" for problem in found]
    assert len(covered) > 200
    assert not wrong, "\n".join(wrong)


class Fragile:
    """A user's block, with every optional method, any of which may fail."""

    def __init__(self, block):
        self.block, self.setting, self.ids = block, 0, None

    def __call__(self, *arguments):
        may_fail()
        result = self.block(*arguments)
        may_fail()
        return result

    def setup(self, table):
        may_fail()

    def state_dict(self):
        may_fail()
        return {}

    def load_state_dict(self, state):
        may_fail()

    def on_change(self, slots, table):
        may_fail()

    def clear(self):
        may_fail()


class FragileReader(Fragile):
    before, after = 1, 2

    def __init__(self):
        super().__init__(lambda window: {"later": window.at("reward", 2)})


class FragileObject:
    def __deepcopy__(self, memo):
        may_fail()
        return self

    def __reduce__(self):
        may_fail()
        return FragileObject, ()

    def __eq__(self, other):
        return type(other) is FragileObject


class Lazy:
    """An array of another library, which is computed when it is asked for."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        may_fail()
        return self.values


class FragileTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        may_fail()
        return super().__torch_function__(function, types, arguments, options)


@pytest.mark.parametrize("join", ["read", "write"])
@pytest.mark.parametrize("backend", SWEPT_BACKENDS)
def test_a_users_block_or_value_fails(backend, join, tmp_path, monkeypatch):
    def fresh(count=60, capacity=cases.CAPACITY):
        buffer = rl.Buffer(
            capacity,
            priorities={"surprise": Fragile(rl.SurprisePriority())},
            eviction=Fragile(rl.Reservoir() if join == "write" else rl.FIFO()),
            sampler=Fragile(rl.UniformSampler()),
            readers=[FragileReader()],
            join=join,
            fields={"note": object},
            backend=backend,
            seed=0,
        )
        buffer.extend(*noted(0, count))
        return buffer

    def noted(start, count):
        rows, streams = cases.steps(start, count)
        return rows | {"note": [FragileObject()] * count}, streams

    def look(buffer):
        buffer.save(tmp_path / "rescued.ckpt")
        state = buffer.state_dict()
        return state, buffer.extend(*noted(90, 12)), cases.shown(buffer.sample(20))

    def fragile(array):
        return torch.from_numpy(array).as_subclass(FragileTensor)

    monkeypatch.setattr(sys.modules[__name__], "NUMPY_ALLOCATORS", ())
    monkeypatch.setattr(sys.modules[__name__], "allocates", lambda operation: False)
    ids = fresh().contents().ids[::9].numpy()
    values = {"surprise": ids % 3, "reward": ids % 5, "note": [FragileObject()] * len(ids)}
    calls = {
        "extend": (rl.Buffer.extend, *noted(60, 9)),
        "update": (rl.Buffer.update_items, ids, values),
        "remove": (rl.Buffer.remove, ids),
        "get": (rl.Buffer.get, ids),
        "sample": (lambda b: b.sample(3, batches=2),),
        "end_episode": (rl.Buffer.end_episode, np.array([1])),
        "refresh": (lambda b: b.refresh("surprise", limit=5),),
        "clear": (rl.Buffer.clear,),
        "save": (lambda b: b.save(tmp_path / "saved.ckpt"),),
        "load": (rl.Buffer.load_state_dict, fresh(20).state_dict()),
        "shrink": (rl.Buffer.load_state_dict, fresh(70, 80).state_dict()),
        "copy": (copy.deepcopy,),
    }
    covered, wrong = set(), []
    for name, (call, *arguments) in calls.items():
        for convert in Lazy, fragile:
            found = sweep(fresh, look, call, arguments, covered, tmp_path / "saved.ckpt", convert)
            wrong += [f"{name}, {problem}" for problem in found]
    assert len(covered) > 20
    assert not wrong, "\n".join(wrong)


def test_a_lasting_failure_to_rebuild_the_indexes_does_not_stop_a_save(tmp_path, monkeypatch):
    kind = "prioritized", "read"
    buffer, twin, loaded = cases.started(kind), cases.started(kind), cases.build(kind)
    twin.extend(*cases.steps(60, 9))
    with monkeypatch.context() as patch:
        patch.setattr("rlblocks.indexes.weighted.Mass.update", lambda *_: np.empty(2**60, "u1"))
        with pytest.raises(MemoryError):
            buffer.extend(*cases.steps(60, 9))
        buffer.save(tmp_path / "rescued.ckpt")
    loaded.load(tmp_path / "rescued.ckpt")
    expected = outlook(kind, twin)
    assert same(outlook(kind, loaded), expected)
    assert same(outlook(kind, buffer), expected)
