"""One module a library. Each function builds a full buffer and returns one step of its workload.

A library that lacks a kind of buffer lacks that function, or raises `Unable` from it.
"""


class Unable(Exception):
    """The library cannot read rows in this way."""
