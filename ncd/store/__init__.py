"""Activations, and the zarr format that holds them."""
