"""Loaders, the numbers of their items, and their shares across ranks."""
