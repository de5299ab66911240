"""Benchmarks. `python -m benchmarks --help` lists the side-by-side ones."""
