"""Torch's global modes change nothing: every call gives what it gives outside them."""

import contextlib
import copy
import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import rlblocks as rl
from tests.checkpoints.raw import assert_same, same
from tests.faults import cases
from tests.faults.cases import KINDS, SWEPT_BACKENDS, outlook


@contextlib.contextmanager
def setting(set_it, during, usual):
    set_it(during)
    try:
        yield
    finally:
        set_it(usual)


def within(context):
    def run(function):
        with context():
            return function()

    return run


def transformed(transform):
    def run(function):
        results = []
        transform(lambda x: results.append(function()) or x.sum())(torch.ones(2))
        return results[0]

    return run


MODES = {
    "default device": within(lambda: torch.device("meta")),
    "float64": within(lambda: setting(torch.set_default_dtype, torch.float64, torch.float32)),
    "bfloat16": within(lambda: setting(torch.set_default_dtype, torch.bfloat16, torch.float32)),
    "autocast": within(lambda: torch.autocast("cpu", torch.bfloat16)),
    "inference": within(torch.inference_mode),
    "deterministic": within(lambda: setting(torch.use_deterministic_algorithms, True, False)),
    "forward gradients": within(forward_ad.dual_level),
    "vmap": transformed(torch.func.vmap),
}
TRACING = {
    "fake": within(FakeTensorMode),
    "fake with real inputs": within(lambda: FakeTensorMode(allow_non_fake_inputs=True)),
    "grad": transformed(torch.func.grad),
    "jacfwd": transformed(torch.func.jacfwd),
    "functionalize": transformed(torch.func.functionalize),
}
"""Under these, the tensors that a call makes have no memory of their own."""
ALL = MODES | TRACING


@pytest.mark.filterwarnings("ignore:a step's 'obs' is not")
@pytest.mark.parametrize("backend", SWEPT_BACKENDS)
@pytest.mark.parametrize("kind", KINDS if cases.THOROUGH else [*KINDS[:2], KINDS[-1]], ids=" ".join)
def test_every_call_under_every_mode(kind, backend, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    calls = cases.calls(kind, cases.started(kind, backend=backend), tmp_path)
    # Those that replace the contents come last, so that the others have rows to work on.
    order = sorted(calls, key=lambda name: (name == "clear", "load" in name))

    def play(run, tracing=False):
        # A block that is made or copied while tracing has tensors without memory, and is refused.
        shown, outside = {}, within(contextlib.nullcontext)
        buffer = (outside if tracing else run)(lambda: cases.started(kind, backend=backend))
        for name in order:
            call, *arguments = calls[name]
            runner = outside if tracing and name == "copy" else run
            shown[name] = runner(functools.partial(call, buffer, *arguments))
            if name in ("extend", "load_state_dict"):  # what a mode has made also works outside it
                shown[f"after {name}"] = outlook(kind, buffer)
        return shown | {"at the end": outlook(kind, buffer)}

    expected, wrong = play(lambda function: function()), []
    for mode, run in ALL.items():
        try:
            got = play(run, mode in TRACING)
        except Exception as error:
            wrong.append(f"{mode}: {error!r:.200}")
            continue
        wrong += [f"{mode}: {name}" for name in expected if not same(got[name], expected[name])][:1]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("join", ["read", "write"])
@pytest.mark.parametrize("backend", cases.BACKENDS)
def test_float16_frames_under_bfloat16_autocast(backend, join):
    def sampled():
        buffer = rl.presets.fifo(40, join=join, backend=backend, seed=0, **cases.STACKS)
        rows, streams = cases.as_tensors(cases.steps(0, 50))
        half = {name: rows[name].half() for name in ("obs", "next_obs", "reward")}
        buffer.extend(rows | half, streams)
        return cases.shown(rl.Mix([buffer, copy.deepcopy(buffer)], seed=0).sample(8))

    assert_same(MODES["autocast"](sampled), sampled())


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_recording_a_call_in_a_graph_is_refused(mode):
    buffer = cases.started(("fifo", "plain"))
    with pytest.raises(ValueError, match="cannot record"):
        make_fx(lambda x: x + buffer.sample(2).reward, tracing_mode=mode)(torch.ones(2))


def test_a_loss_under_grad_may_draw_its_own_batch():
    buffer, other = (cases.started(("prioritized", "read")) for _ in range(2))
    gradient = torch.func.grad(lambda w: (w * buffer.sample(5).reward).sum())(torch.ones(5))
    assert torch.equal(gradient, other.sample(5).reward)
