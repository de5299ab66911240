"""Devices without values, without float64, or not there at all."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rlblocks import Buffer, presets
from tests.devices.cases import build, every_preset, feed, learn

ABSENT = [f"cuda:{torch.cuda.device_count()}", "gpu"] + ["cuda"] * (not torch.cuda.is_available())


@every_preset
def test_the_loop_needs_no_value(case):
    """Reading anything from the device "meta" raises."""
    buffer = build(case, device="meta")
    ids = buffer.extend(*feed(0, "meta"))
    batch = learn(buffer)
    assert ids.shape == (12,) and len(batch) == 16
    assert all(tensor.is_meta for tensor in tree_leaves((ids, batch)))


def test_a_planted_read_raises_on_meta():
    buffer = Buffer(30, device="meta", sampler=lambda n, table: (torch.arange(len(table)), None))
    buffer.extend(*feed(0, "meta"))
    with pytest.raises(RuntimeError, match="meta"):
        buffer.sample(12)


@pytest.mark.parametrize("name", ABSENT)
def test_an_absent_device_is_refused(name):
    buffer = presets.fifo(30)
    buffer.extend(*feed(0))
    for attempt in (
        lambda: presets.prioritized(30, device=name),
        lambda: presets.fifo(30, deliver_to=name),
        lambda: buffer.to(name),
    ):
        with pytest.raises(ValueError, match=f"device '{name}' is not available"):
            attempt()
    assert buffer.device.type == "cpu" and len(buffer.sample(4)) == 4


class MetaWithoutFloat64(TorchFunctionMode):
    """Refuses as Apple's MPS does, with a `TypeError`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and result.is_meta and result.dtype == torch.float64:
            raise TypeError("this device doesn't support float64")
        return result


def test_a_device_without_float64_is_refused_and_the_advice_works():
    with MetaWithoutFloat64():
        with pytest.raises(ValueError, match=r'no float64.*deliver_to="meta"'):
            presets.prioritized(30, device="meta")
        buffer = presets.prioritized(30, deliver_to="meta", gamma=0.9, n_step=2)
        buffer.extend(*feed(0))
        with pytest.raises(ValueError, match="no float64"):
            buffer.to("meta")
        assert all(tensor.is_meta for tensor in tree_leaves(buffer.sample(4)))


def test_triton_is_refused_off_cuda(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="serves CUDA"):
        presets.prioritized(30, backend="triton")


def test_without_triton_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match=r"\[triton\]"):
        presets.prioritized(30, backend="triton")
