"""What blocks look up: derived from a table, updated as it is written, and never saved."""
