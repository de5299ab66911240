"""Compiles for an H100 what real calls would launch, with no driver. Run by name."""

import types

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from rlblocks.kernels import choose_kernels, triton_kernels
from rlblocks.kernels.structures import Ledger, SumTree

CPU = torch.device("cpu")


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that calls ask for. Triton's own launcher types the arguments; nothing runs."""
    driver = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    kernels, run = [], triton.JITFunction.run
    triton.runtime.driver.set_active(driver)
    monkeypatch.setattr(
        triton.JITFunction,
        "run",
        lambda *arguments, **options: kernels.append(run(*arguments, **options | {"warmup": True})),
    )
    return kernels


def tree_of(count, minima):
    values = torch.ones(count + 1, dtype=torch.float64)
    return SumTree(count, triton_kernels.fan_out(count, CPU), CPU, minima, values)


def test_every_program_compiles_and_keeps_float64(compiled):
    ledger, slots = Ledger(1, CPU), torch.arange(4)
    deep, shallow = tree_of(1_000_000, False), tree_of(10, True)
    triton_kernels.weigh(deep, slots, None, 0.6, 1e-6, 1.0)
    triton_kernels.weigh(shallow, slots, torch.ones(11, dtype=torch.bool), 0.6, 1e-6, 1.0)
    triton_kernels.draw(ledger, deep, 256, True, ledger.shared.half)
    triton_kernels.draw(ledger, shallow, 256, False, ledger.shared.half)
    names = {"set_leaves", "set_parents", "set_keys", "draw_leaves", "set_weights"}
    assert {kernel.name for kernel in compiled} == names
    for kernel in compiled:
        assert kernel.asm["cubin"] and ".target sm_90" in kernel.asm["ptx"]
        # The interpreter would not show a number that passed through float32.
        assert ("f32" in kernel.asm["ttir"]) == (kernel.name == "set_weights"), kernel.name


def test_a_new_batch_size_or_alpha_compiles_nothing(compiled):
    ledger, tree, slots = Ledger(1, CPU), tree_of(1_000_000, False), torch.arange(40)
    for start, size, alpha in [(0, 32, 0.6), (1, 1, 1.0), (3, 7, 0.0)]:
        triton_kernels.weigh(tree, slots[start : start + size], None, alpha, 0.0, 1.0)
        triton_kernels.draw(ledger, tree, size, True, ledger.shared.half)
    assert len(compiled) == 3 * (3 + 3)
    assert len({kernel.hash for kernel in compiled}) == 5


def test_a_missing_c_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(ImportError, match="C compiler, and found no gcc or clang"):
        choose_kernels("triton", torch.device("cuda"))
    (tmp_path / "own-cc").touch(0o755)
    monkeypatch.setenv("CC", "own-cc")
    assert choose_kernels("triton", torch.device("cuda")) is triton_kernels
