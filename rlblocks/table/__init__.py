"""What a table holds: rows, their ids and links, and priority columns."""
