"""Concepts: tables of the traits that classes have, and annotations of single samples."""

from ncd.concepts.annotations import Annotations
from ncd.concepts.table import Concepts, as_concepts

__all__ = ["Annotations", "Concepts", "as_concepts"]
