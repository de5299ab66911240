"""Any tensor that torch can make gives what a plain one does, or is refused and changes nothing."""

import copy

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map, tree_map_only

import rlblocks as rl
from tests.checkpoints.raw import assert_same, same
from tests.faults import cases
from tests.faults.cases import KINDS, SWEPT_BACKENDS, THOROUGH, outlook

pytestmark = pytest.mark.filterwarnings("ignore")  # torch warns of most of these tensors


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Has no memory of its own, as a DTensor."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        arguments, options = tree_map_only(cls, lambda t: t.inner, (arguments, options or {}))
        return tree_map_only(torch.Tensor, cls, operation(*arguments, **options))


def real(function):
    return lambda tensor: function(tensor) if tensor.is_floating_point() else tensor


def strided(tensor):
    return torch.stack([torch.zeros_like(tensor), tensor], -1)[..., 1]


def misaligned(tensor):
    memory = bytearray(b"\0" + tensor.numpy().tobytes())
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


def other_true(tensor):
    return (tensor.to(torch.uint8) * 2).view(torch.bool) if tensor.dtype == torch.bool else tensor


def inferred(tensor):
    with torch.inference_mode():
        return tensor.clone()


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def escaped(tensor):
    """Kept from inside a transform that has ended."""
    kept = []
    torch.func.vmap(lambda each: kept.append(each) or each)(tensor[None])
    return kept[0]


def narrowed(dtype):
    def convert(tensor):
        fits = tensor.dtype == torch.int64 and torch.equal(tensor.to(dtype).long(), tensor)
        return tensor.to(dtype) if fits else tensor

    return convert


TAKEN = {
    "subclass": lambda t: t.as_subclass(Tagged),
    "bfloat16 subclass": real(lambda t: t.bfloat16().as_subclass(Tagged)),
    "parameter": lambda t: torch.nn.Parameter(t, requires_grad=t.is_floating_point()),
    "in a graph": real(lambda t: t.clone().requires_grad_() * 1),
    "strided": strided,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "offset": lambda t: torch.stack([torch.zeros_like(t), t])[1],
    "misaligned": misaligned,
    "negative bit": lambda t: t if t.dtype == torch.bool else torch._neg_view(-t),
    "true as 2": other_true,
    "inference": inferred,
    "shared": lambda t: t.clone().share_memory_(),
    "float16": real(torch.Tensor.half),
    "int16": narrowed(torch.int16),
    "uint8": narrowed(torch.uint8),
    "uint64": narrowed(torch.uint64),
}
"""These have the values of the tensor that they are made from."""
CONSTANT = {
    "zeros with no memory": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
    "expanded": lambda t: torch.zeros((), dtype=t.dtype).expand(t.shape),
}
"""These have zeros."""
REFUSABLE = {
    "wrapper": Wrapper,
    "fake": lambda t: FakeTensorMode().from_tensor(t),
    "meta": lambda t: t.to("meta"),
    "freed": freed,
    "functional": torch._to_functional_tensor,
    "escaped": escaped,
    "sparse": torch.Tensor.to_sparse,
    "nested": lambda t: torch.nested.nested_tensor(list(t[None])),
    "masked": lambda t: torch.masked.masked_tensor(t, torch.ones_like(t, dtype=torch.bool)),
    "uninitialized": lambda t: torch.nn.UninitializedBuffer(),
    "quantized": real(lambda t: torch.quantize_per_tensor(t.float(), 1.0, 0, torch.qint32)),
    "mkldnn": real(lambda t: t.float().to_mkldnn() if t.ndim else t),
    "complex": real(lambda t: t.cfloat().conj()),
    "bits": lambda t: torch.zeros(t.shape, dtype=torch.uint8).view(torch.bits8),
    "float8": lambda t: torch.zeros_like(t).to(torch.float8_e5m2),
}
ODD = TAKEN | CONSTANT | REFUSABLE
SHAPELESS = ("meta", "nested", "uninitialized")
"""Torch itself refuses to give these a shape or to move them, with an error of its own."""


def plain_twin(name):
    return torch.zeros_like if name in (*CONSTANT, "bits", "float8") else torch.clone


def attempt(fresh, look, call, convert):
    """What `call(buffer, convert)` returns and leaves, or its refusal and what that leaves."""
    buffer = fresh()
    try:
        result = call(buffer, convert)
    except (TypeError, ValueError) as error:
        return error, look(buffer)
    return tree_map_only(torch.Tensor, torch.Tensor.tolist, result), look(buffer)


def problems(fresh, look, call, names=ODD):
    """Yields each kind of tensor that is neither read right nor refused cleanly."""
    before = look(fresh())
    expected = {f: attempt(fresh, look, call, f) for f in (torch.clone, torch.zeros_like)}
    assert not isinstance(expected[torch.clone][0], Exception)
    for name in names:
        wanted = expected[plain_twin(name)]
        try:
            result, left = attempt(fresh, look, call, ODD[name])
        except Exception as error:
            yield f"{name}: {error!r:.150}"
            continue
        if not isinstance(result, Exception):
            if not same((result, left), wanted):
                yield f"{name}: another result"
        elif not same(left, before):
            yield f"{name}: a change, and then {result!r:.150}"
        elif name not in REFUSABLE and not isinstance(wanted[0], Exception):
            yield f"{name}: refused with {result!r:.150}"


CALLS = ["masked extend", "update", "remove", "end_episode", *["add", "reduce", "get"] * THOROUGH]


def state_of(buffer):
    return buffer.state_dict()


@pytest.mark.parametrize("backend", SWEPT_BACKENDS)
@pytest.mark.parametrize("kind", KINDS if THOROUGH else KINDS[1:2], ids=" ".join)
def test_as_an_argument_of_a_call(kind, backend, tmp_path):
    buffer, wrong = cases.started(kind, backend=backend), []
    calls = cases.calls(kind, buffer, tmp_path)

    def fresh():
        return copy.deepcopy(buffer)

    for name in [name for name in CALLS if name in calls]:
        function, *arguments = calls[name]
        arguments = tree_map(torch.as_tensor, arguments)
        for position in range(len(arguments)):

            def call(buffer, convert, function=function, arguments=arguments, position=position):
                given = list(arguments)
                given[position] = tree_map(convert, given[position])
                return function(buffer, *given)

            wrong += [f"{name}, {position}, {each}" for each in problems(fresh, state_of, call)]
    assert not wrong, "\n".join(wrong)


class Later:
    before, after = 0, 1

    def __init__(self, convert):
        self.convert = convert

    def __call__(self, window):
        values = window.at("reward", 1)
        return {"later": self.convert(values), "flag": self.convert(values > 4)}


class Relabel(Later):
    def relabel(self, window):
        return {"reward": self.convert(window["reward"] + 1)}

    def __call__(self, window):
        return {"sum": window.discounted_sum("reward", 0.5, 2)}


def blocks(convert):
    """Users' blocks that pass what they return through `convert`."""

    def drawn(count, table):
        return table.random_slots(count)

    return {
        "priorities": {"priorities": {"own": lambda rows, _: convert(rows["reward"] + 1)}},
        "placed slots": {"eviction": lambda rows, table: convert(table.ring_slots(rows.count))},
        "drawn slots": {"sampler": lambda n, table: (convert(drawn(n, table)), None)},
        "weights": {"sampler": lambda n, t: (drawn(n, t), convert(torch.arange(1.0, n + 1)))},
        "on read": {"readers": [Later(convert)], "join": "read"},
        "on write": {"readers": [Later(convert)], "join": "write"},
        "relabelled": {"readers": [Relabel(convert)], "join": "read"},
    }


@pytest.mark.parametrize("backend", SWEPT_BACKENDS)
@pytest.mark.parametrize("role", blocks(None))
def test_as_what_a_block_returns(role, backend):
    current = [torch.clone]

    def fresh():
        current[0] = torch.clone
        buffer = rl.Buffer(20, backend=backend, seed=0, **blocks(lambda t: current[0](t))[role])
        buffer.extend(*cases.steps(0, 15))
        return buffer

    def call(buffer, convert):
        current[0] = convert
        if role in ("priorities", "placed slots", "on write"):
            return buffer.extend(*cases.steps(15, 9))
        return cases.shown(buffer.sample(6))

    names = {
        # Nothing is stored: the batch has what the reader made.
        "on read": [*TAKEN, "expanded"],
        "relabelled": [*TAKEN, *CONSTANT],
        # A stored field keeps the dtype that the reader first gave it.
        "on write": [name for name in ODD if "float16" not in name and name not in SHAPELESS],
    }
    wrong = list(problems(fresh, state_of, call, names.get(role, ODD)))
    assert not wrong, "\n".join(wrong)


SLOTS = torch.tensor([[3, 1], [4, 2]])
LOOK_UPS = {
    "rows": lambda table, convert: table.rows(convert(SLOTS)),
    "locate": lambda table, convert: table.locate(convert(SLOTS)),
    "newest": lambda table, convert: table.newest(convert(SLOTS)),
    "chances": lambda table, convert: table.weighted("own").probabilities(convert(SLOTS)),
    "masses": lambda table, convert: table.weighted("own").masses(convert(SLOTS)),
    "beta": lambda t, convert: t.weighted("own").draw_with_weights(4, convert(torch.tensor(0.5))),
    "groups": lambda table, convert: table.groups("task").draw(convert(SLOTS[0] // 2)),
    "keyed": lambda table, convert: table.keyed("own").find(convert(SLOTS.double())),
}


@pytest.mark.parametrize("backend", SWEPT_BACKENDS)
@pytest.mark.parametrize("name", [*LOOK_UPS, "among", "progress"])
def test_as_an_argument_of_an_index(name, backend):
    current = [torch.clone]

    def evict(rows, table):
        return table.ranked("own").place(rows, among=current[0](rows["reward"] > 3))

    def fresh():
        current[0] = torch.clone
        priorities = {"own": rl.RewardPriority()}
        buffer = rl.Buffer(9, priorities=priorities, eviction=evict, backend=backend, seed=0)
        buffer.extend(*cases.steps(0, 15))
        return buffer

    def call(buffer, convert):
        current[0] = convert
        if name == "among":
            return buffer.extend(*cases.steps(15, 9))
        if name == "progress":
            return buffer.table.shuffled_slots(4, convert(torch.zeros(3, dtype=torch.int64)))
        return LOOK_UPS[name](buffer.table, convert)

    # The progress is advanced in place, so it may be refused for anything that needs a copy.
    names = [each for each in ODD if (name, each) != ("progress", "inference")]
    wrong = [p for p in problems(fresh, state_of, call, names) if "progress must be" not in p]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("name", ODD)
def test_as_the_first_rows(name):
    rows = {"obs": torch.arange(12.0).view(3, 4), "flag": torch.tensor([True, False, True])}
    buffer = rl.Buffer(5, compress=["obs"] * (list(ODD).index(name) % 2))
    try:
        buffer.extend(tree_map(ODD[name], rows))
    except (TypeError, ValueError):
        assert name in REFUSABLE
        assert (len(buffer), buffer.table.fields) == (0, [])
        return
    for field, values in copy.deepcopy(buffer).contents().fields.items():
        assert type(values) is torch.Tensor
        values = values.view(torch.uint8) if name == "bits" else values
        assert values.cfloat().tolist() == plain_twin(name)(rows[field]).cfloat().tolist()


@pytest.mark.parametrize("kind", KINDS[: 1 + THOROUGH], ids=" ".join)
def test_in_a_state_dict(kind):
    state = cases.started(kind).state_dict()

    def call(buffer, convert):
        buffer.load_state_dict(tree_map_only(torch.Tensor, convert, state))

    names = [
        n for n in ODD if n not in ("bfloat16 subclass", "float16", "int16", "uint8", "uint64")
    ]
    wrong = list(problems(lambda: cases.build(kind), lambda b: outlook(kind, b), call, names))
    assert not wrong, "\n".join(wrong)


def test_the_gradient_of_a_sign_is_zeros():
    buffer, x = rl.presets.prioritized(4), torch.randn(4, requires_grad=True)
    ids = buffer.extend({"x": np.arange(4)})
    buffer.update_items(ids, {"surprise": torch.autograd.grad(x.sgn().sum(), x)[0]})
    assert_same(buffer.contents().surprise, torch.zeros(4, dtype=torch.float64))
