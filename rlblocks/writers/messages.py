"""What a writer says to the owner. Plain tuples, as they pickle fastest.

Before them comes one bool: whether the writer's streams are to be any that are free.
"""

ROWS = 0  # (ROWS, ring, stream, start, count); `stream` is None if the ring has one for each row
CALL = 1  # (CALL, method, streams, the other arguments pickled)
RING = 2  # (RING, ring, layout, capacity), answered with the new ring's file
REPORT = 3  # (REPORT,), answered with (first error or None, errors, whether rings may be reused)
HEARD = 4  # (HEARD, errors): the collector's own code has been told of these
LEAVE = 5  # (LEAVE,): its episodes are cut, and it will hear of no more errors
