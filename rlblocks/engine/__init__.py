"""The calls of a buffer, each from its input to the change of the table."""
