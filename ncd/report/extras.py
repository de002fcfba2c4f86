"""The optional results that a report shows beside its dissection."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.dissection import Dissection
from ncd.analysis.probing.result import Probes
from ncd.core.errors import NcdError
from ncd.plot.selection import require_result
from ncd.report.probes import require_of

DETECTOR = ["layer", "unit", "concept", "sign"]
_COUNT = ["layer", "family", "detectors"]


@dataclass(frozen=True)
class Extras:
    """The arguments of `write_report` of the same names."""

    comparison: xr.Dataset | None
    ablation: pd.DataFrame | None
    stability: pd.DataFrame | None
    confirmation: pd.DataFrame | None
    controls: list[pd.DataFrame]
    correlations: pd.DataFrame | None
    probes: Probes | None

    def require_of(self, found: Dissection) -> None:
        """Refuse what is not the result it should be, or comes from another dissection."""
        if self.probes is not None:
            require_of(self.probes, found)
        # A result that was joined or rebuilt may have lost its mark, so its contents count too.
        fits: dict[str, bool] = {}
        if (comparison := self.comparison) is not None:
            dims = ("layer", "family", "concept")
            require_result(comparison, "ncd.compare", "dice", "anps", "anps_global", "group", *dims)
            if dropped := [dim for dim in ("group", "sign", *dims) if dim not in comparison.dims]:
                raise NcdError(f"`comparison` lacks the dimension {dropped[0]!r}. Select by lists.")
            fits["comparison"] = all(
                set(comparison[dim].values) <= set(found.evidence[dim].values) for dim in dims
            )
        if self.ablation is not None:
            keys = ["concept", "sign"]
            require_result(self.ablation, "ncd.ablate", *keys, "damage_on", "p_adjusted", "draws")
            fits["ablation"] = _rows(self.ablation, keys) <= _rows(found.detectors, keys)
        for name, table, maker, column in (
            ("stability", self.stability, "ncd.stability", "stability"),
            ("confirmation", self.confirmation, "ncd.confirm", "confirmed"),
        ):
            if table is not None:
                require_result(table, maker, *DETECTOR, "score", column)
                own = found.detectors.merge(table, on=DETECTOR)
                whole = len(own) == len(table) == len(found.detectors)
                fits[name] = whole and np.allclose(own["score_x"], own["score_y"])
        for table in self.controls:
            require_result(table, "a control", *_COUNT, "control", "control_low", "control_high")
            agrees = _rows(table, _COUNT) <= _rows(found.summary(), _COUNT)
            fits["controls"] = fits.get("controls", True) and agrees
        if self.correlations is not None:
            require_result(
                self.correlations, "ncd.correlate", "measure", "rating", "pearson_p_adjusted"
            )
        for name, result in self._results():
            marked = result.attrs.get("dissection", found.fingerprint)
            fits[name] = fits.get(name, True) and marked == found.fingerprint
        if strangers := [name for name, agrees in fits.items() if not agrees]:
            raise NcdError(
                f"`{strangers[0]}` does not match this dissection's detectors. "
                "Compute it from this dissection, and pass it whole."
            )

    def notes(self) -> Iterator[str]:
        """What the results themselves say a reader should know."""
        yield from (f"Probes: {note}" for note in (self.probes.notes if self.probes else ()))
        for name, result in self._results():
            if differences := result.attrs.get("allowed"):
                yield f"For the {name}, this difference was explicitly allowed: {differences}."
            if reason := result.attrs.get("no_band"):
                yield reason
        if self.ablation is not None:
            yield from (f"Ablation: {note}" for note in self.ablation.attrs.get("notes", ()))

    def _results(self) -> list[tuple[str, Any]]:
        named = [
            (name, each) for name, each in vars(self).items() if name not in ("controls", "probes")
        ]
        named += [("controls", table) for table in self.controls]
        return [(name, each) for name, each in named if each is not None]


def _rows(table: pd.DataFrame, keys: list[str]) -> set[tuple[object, ...]]:
    return set(table[keys].itertuples(index=False, name=None))
