"""What a change will write, as plain data. A plan may be refused, and has changed nothing."""
