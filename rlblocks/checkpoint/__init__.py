"""Checkpoints: a buffer's state, and the file that holds it."""
