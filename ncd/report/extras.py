"""The optional results that a report shows beside its dissection."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.dissection import Dissection
from ncd.answering import compatibility
from ncd.answering.compatibility import has_rows, require_match, require_result
from ncd.probing.result import Probes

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
            compatibility.match_probes(found, self.probes)
        if self.comparison is not None:
            compatibility.match_comparison(found, self.comparison)
        if self.ablation is not None:
            compatibility.match_ablation(found, self.ablation)
        for name, table, maker, column in (
            ("stability", self.stability, "ncd.stability", "stability"),
            ("confirmation", self.confirmation, "ncd.confirm", "confirmed"),
        ):
            if table is not None:
                require_result(table, maker, *DETECTOR, "score", column)
                own = found.detectors.merge(table, on=DETECTOR)
                fits = len(own) == len(table) == len(found.detectors)
                require_match(
                    found, name, table, fits and np.allclose(own["score_x"], own["score_y"])
                )
        for table in self.controls:
            require_result(table, "a control", *_COUNT, "control", "control_low", "control_high")
            require_match(found, "controls", table, has_rows(found.summary(), table, _COUNT))
        if (table := self.correlations) is not None:
            require_result(table, "ncd.correlate", "measure", "rating", "pearson_p_adjusted")
            require_match(found, "correlations", table)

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
