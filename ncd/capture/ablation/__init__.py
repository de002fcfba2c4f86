"""Removes neurons, directions or features from a live model, and judges the damage."""
