"""Replay buffers composed from small blocks."""
