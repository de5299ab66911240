"""Buffers on the device under test, which fail if the training loop's calls wait for it."""

import contextlib
import functools
import math
import os

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from rlblocks import Buffer, presets
from tests.devices.like_cuda import Unordered, capturing


@contextlib.contextmanager
def no_host_reads(device):
    if device == "sim":
        from tests.simulated_device import no_waits

        with no_waits():
            yield
    elif device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        yield


@contextlib.contextmanager
def never_waiting(device):
    """Also fails on an upload that does not wait, where the device can tell."""
    if device != "sim":
        with no_host_reads(device):
            yield
        return
    from tests.simulated_device import counts

    before = counts["uploads"]
    with no_host_reads(device):
        yield
    assert counts["uploads"] == before, "this call copied to the device"


def captured(step, device):
    """Runs `step` once as a graph. Returns its result, and a function that runs it again."""
    if device == "sim":
        with capturing() as recording, no_host_reads(device):
            return step(), recording.replay
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    graph.replay()
    return result, graph.replay


def as_cuda_would(device):
    return Unordered() if device == "sim" else contextlib.nullcontext()


class Kit:
    def __init__(self, device, backend):
        self.device = device
        self.on_cpu = device == "cpu"
        self.options = {"device": device, "backend": backend, "seed": 0}

    def buffer(self, *arguments, **options):
        return Watched(Buffer(*arguments, **self.options | options), self.device)

    def preset(self, name, *arguments, **options):
        return Watched(getattr(presets, name)(*arguments, **self.options | options), self.device)

    @contextlib.contextmanager
    def reports(self, buffer, on_cpu, on_device):
        """The CPU raises at once; a device counts, and `check` raises."""
        with pytest.raises(ValueError, match=on_cpu) if self.on_cpu else contextlib.nullcontext():
            yield
        if not self.on_cpu:
            with pytest.raises(ValueError, match=on_device):
                buffer.check()
        buffer.check()


class Watched:
    """Takes and gives host values, so that one test reads the same on every device."""

    def __init__(self, buffer, device):
        self.buffer = buffer
        self._device = device

    def __getattr__(self, name):
        return getattr(self.buffer, name)

    def __len__(self):
        return len(self.buffer)

    def _call(self, method, *arguments, **options):
        if self._device != "cpu":
            is_array = lambda value: isinstance(value, list)  # noqa: E731
            arguments, options = tree_map(self._upload, (arguments, options), is_leaf=is_array)
        with no_host_reads(self._device if self.buffer.table.fields else "cpu"):
            result = method(*arguments, **options)
        assert all(x.device == self.buffer.device for x in tree_leaves(result) if x is not None)
        return None if result is None else tree_map(lambda x: x.to("cpu"), result)

    def _upload(self, value):
        if isinstance(value, list | np.ndarray):
            value = torch.from_numpy(np.array(value))
        return value.to(self._device) if torch.is_tensor(value) else value

    def add(self, row, stream=0):
        return self._call(self.buffer.add, tree_map(_as_array, row), stream)

    def extend(self, *arguments, **options):
        return self._call(self.buffer.extend, *arguments, **options)

    def sample(self, batch_size, **blocks):
        return self._call(functools.partial(self.buffer.sample, **blocks), batch_size)

    def get(self, ids):
        return self._call(self.buffer.get, ids)

    def remove(self, ids):
        return self._call(self.buffer.remove, ids)

    def update_items(self, ids, values, **options):
        return self._call(functools.partial(self.buffer.update_items, **options), ids, values)

    def ask(self, question, *arguments):
        """What `question(table, *arguments)` gives, as it would to a block."""
        return self._call(functools.partial(question, self.buffer.table), *arguments)

    def contents(self):
        return self.buffer.contents().to("cpu")

    def held(self, field="k"):
        contents = self.contents()
        return contents[field].tolist() if len(contents) else []


def _as_array(value):
    return np.asarray(value) if isinstance(value, int | float | np.generic) else value


def seeds(count):
    """The first few, unless `MODEL_SEEDS=100:500` in the environment asks for others."""
    return range(*map(int, os.environ.get("MODEL_SEEDS", str(count)).split(":")))


def walk(stop, start=0, episode=10):
    """Steps of one stream that count up, in episodes that terminate."""
    k = np.arange(start, stop)
    flags = {"terminated": k % episode == episode - 1, "truncated": k < 0}
    return {"k": k, "obs": k, "action": k + 100, "reward": k * 1.0, "next_obs": k + 1} | flags


def columns(rows):
    """A list of rows as arrays by field."""
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def assert_frequencies(values, probabilities):
    """A chi-square test, at a level that a right sampler fails once in 30,000 seeds."""
    probabilities = np.asarray(probabilities, float) / np.sum(probabilities)
    counts = np.bincount(np.asarray(values).ravel(), minlength=len(probabilities))
    possible = probabilities > 0
    assert len(counts) == len(probabilities) and not counts[~possible].any()
    expected = probabilities[possible] * counts.sum()
    statistic = ((counts[possible] - expected) ** 2 / expected).sum()
    freedom = max(possible.sum() - 1, 1)
    spread = 2 / (9 * freedom)  # Wilson and Hilferty's approximation, at four standard deviations
    assert statistic < freedom * (1 - spread + 4 * math.sqrt(spread)) ** 3
