"""Tools for testing plugins and analyses: a conformance check per seam, and a simulator."""

from ncd.testing.conformance import (
    check_concepts,
    check_null,
    check_reducer,
    check_score,
    check_view,
)
from ncd.testing.simulation import Simulation, simulate

__all__ = [
    "Simulation",
    "check_concepts",
    "check_null",
    "check_reducer",
    "check_score",
    "check_view",
    "simulate",
]


def __dir__() -> list[str]:
    return __all__
