"""The four decisions of a buffer: priorities, evictions, samplers and readers."""
