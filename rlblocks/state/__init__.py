"""What a table holds: rows, ids, links, streams and priority columns."""
