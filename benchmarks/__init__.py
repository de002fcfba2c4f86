"""Benchmarks, run from a clone: `python -m benchmarks`."""
