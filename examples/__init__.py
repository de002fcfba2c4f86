"""Worked examples, run from a clone as `python -m examples.NAME`."""
