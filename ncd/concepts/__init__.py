"""Concept tables: which classes have a trait, which lack it, and to which it does not apply."""

from ncd.concepts.table import Concepts, as_concepts

__all__ = ["Concepts", "as_concepts"]
