"""Torch's global modes change nothing: every call gives what it gives outside them."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.autograd import forward_ad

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


MODES = {
    "default device": within(lambda: torch.device("meta")),
    "float64": within(lambda: setting(torch.set_default_dtype, torch.float64, torch.float32)),
    "bfloat16": within(lambda: setting(torch.set_default_dtype, torch.bfloat16, torch.float32)),
    "autocast": within(lambda: torch.autocast("cpu", torch.bfloat16)),
    "inference": within(torch.inference_mode),
    "deterministic": within(lambda: setting(torch.use_deterministic_algorithms, True, False)),
    "forward gradients": within(forward_ad.dual_level),
}


@pytest.mark.filterwarnings("ignore:a step's 'obs' is not")
@pytest.mark.parametrize("backend", SWEPT_BACKENDS)
@pytest.mark.parametrize("kind", KINDS if cases.THOROUGH else [*KINDS[:2], KINDS[-1]], ids=" ".join)
def test_every_call_under_every_mode(kind, backend, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    calls = cases.calls(kind, cases.started(kind, backend=backend), tmp_path)
    # Those that replace the contents come last, so that the others have rows to work on.
    order = sorted(calls, key=lambda name: (name == "clear", "load" in name))

    def play(run):
        shown, buffer = {}, run(lambda: cases.started(kind, backend=backend))
        for name in order:
            call, *arguments = calls[name]
            shown[name] = run(functools.partial(call, buffer, *arguments))
            if name in ("extend", "load_state_dict"):  # what a mode has made also works outside it
                shown[f"after {name}"] = outlook(kind, buffer)
        return shown | {"at the end": outlook(kind, buffer)}

    expected, wrong = play(lambda function: function()), []
    for mode, run in MODES.items():
        try:
            got = play(run)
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
