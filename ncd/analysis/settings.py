"""What a dissection records of how it was made."""

from typing import Any

from ncd._version import __version__
from ncd.analysis.clusters import Units
from ncd.core.specs import Spec


def recorded_choices(
    given: dict[str, Any], specs: dict[str, Spec], units: Units, *, uses_scale: bool
) -> dict[str, Any]:
    """The settings that ncd may choose, as they were used. It chose those `given` as None."""
    return {
        "null": None,
        **{name: str(spec) for name, spec in specs.items()},
        "automatic": [name for name, value in given.items() if value is None],
        "by": units.name,
        "units": len(units.values),
        "ncd": __version__,
        "uses_scale": uses_scale,
    }
