"""The same calls give the ids, contents and drawable rows that they gave in the release."""

import copy
import functools
import gzip
import json
from pathlib import Path

import pytest

from tests.released.buffers import BUFFERS, RESCORED, STORED, build
from tests.released.scope import EVERYTHING, each_on_a_backend
from tests.released.script import assert_as_released, whole_run


@functools.cache
def traces():
    return json.loads(gzip.decompress(Path(__file__).with_name("traces.json.gz").read_bytes()))


@each_on_a_backend([name for name in (BUFFERS if EVERYTHING else STORED) if name not in RESCORED])
def test_a_run_is_as_released(name, backend):
    assert_as_released(whole_run(build(name, backend=backend)), traces()[name])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry: entry["ages"].reverse(),
        lambda entry: entry["contents"]["ids"].pop(),
        lambda entry: entry["drawable"]["rows"]["discount"].__setitem__(0, 0.126),
        lambda entry: entry["drawable"]["shares"].__setitem__(0, 0.2),
        lambda entry: entry["drawable"]["rows"].pop("weights"),
        lambda entry: entry.update(drawable=None),
    ],
)
def test_the_comparison_finds_a_change(spoil):
    released = traces()["fifo-n_step"]
    changed = copy.deepcopy(released)
    spoil(changed[29])
    with pytest.raises(AssertionError):
        assert_as_released(changed, released)
