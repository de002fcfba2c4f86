"""Calls that run a changed model: without some neurons, or without its training."""
