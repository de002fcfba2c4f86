"""Follows units and input positions through a forward pass."""
