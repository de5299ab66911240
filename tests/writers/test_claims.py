"""The registry of who holds which streams."""

import gc
import weakref
from types import SimpleNamespace

import pytest

from rlblocks import claims, presets


class Source:
    pass


@pytest.mark.parametrize("build", [lambda: presets.fifo(4), SimpleNamespace])
def test_the_lowest_free_run_is_taken_and_a_held_stream_is_refused(build):
    buffer, other_buffer, one, two = build(), build(), Source(), Source()
    claims.take(buffer, one, [2, 6])
    assert claims.take_free(buffer, two, 3) == range(3, 6)
    assert claims.take_free(buffer, two, least=1) == range(1, 2)
    assert claims.take_free(other_buffer, two, 3) == range(3)
    with pytest.raises(ValueError, match="stream 6 is in use by a Source"):
        claims.take(buffer, two, [0, 6])
    assert claims.holder_of(buffer, 0) is None
    claims.take(buffer, one, [2])
    claims.release(buffer, two, [1, 2])
    assert [claims.holder_of(buffer, stream) for stream in (1, 2, 3)] == [None, one, two]
    claims.release(buffer, two)
    assert claims.take_free(buffer, two, 3) == range(3, 6)


def test_neither_side_is_kept_alive():
    buffer, holder = Source(), Source()
    claims.take(buffer, Source(), [0])
    assert claims.take_free(buffer, holder) == range(1)
    alive, key = weakref.ref(buffer), id(buffer)
    del buffer
    gc.collect()
    assert alive() is None
    assert key not in claims._claims
