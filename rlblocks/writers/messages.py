"""What a writer and the owner say to each other. Plain tuples, as they pickle fastest."""

ROWS = 0
"""`(ROWS, ring, stream, start, count)`: a call's rows lie in a ring.

`stream` is `None` if the ring has one for each row.
"""

CALL = 1
"""`(CALL, method, streams)`, with the call's other arguments pickled as the payload."""

RING = 2
"""`(RING, ring, capacity)`, with the layout as the payload and with the ring's file."""

REPORT = 3
"""`(REPORT,)` asks for a reply once all before it is done.

The reply is `(first error or None, count of errors, shared streams, whether rings may be reused)`.
"""

LEAVE = 4
"""`(LEAVE,)`: the process is ending, so its episodes are cut."""
