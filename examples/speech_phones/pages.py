"""The HTML pages of `assess`, after Fig. 6 of the 2024 paper."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
import xarray as xr

from . import figures, healthy, traits
from .blocks import OTHER_NEURONS, STATES
from .outputs import safe_name
from .run import Run
from .scoring import Scale, Score
from .synthetic import PREFIX

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assessment:
    """All that is known of one speaker. `comparison` is None without aligned phones."""

    name: str
    notes: list[str]
    scores: dict[str, Score] = field(default_factory=dict)
    speech_seconds: float = 0
    places: pd.DataFrame = field(default_factory=pd.DataFrame)
    comparison: xr.Dataset | None = None
    judged: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def dice(self) -> pd.DataFrame:
        """The verdicts on Dice in the last layer."""
        assert self.comparison is not None
        return self.judged.droplevel("speaker").loc[traits.headline(self.comparison)]

    @property
    def traits(self) -> pd.DataFrame:
        """The verdicts on the signed traits, from the lowest ANPS up."""
        own = self.judged.droplevel("speaker")
        return own[own["kind"] == "trait"].sort_values("value", kind="stable")

    @property
    def told(self) -> int:
        """How many of the traits could be judged."""
        return int(self.traits["verdict"].isin(healthy.TOLD).sum())

    def traits_that_are(self, verdict: str) -> str:
        """The traits with one verdict, as a list in words."""
        return ", ".join(self.traits.index[self.traits["verdict"] == verdict])


class Pages:
    """Writes an index, a page per speaker, and a page per pair of visits."""

    def __init__(
        self,
        run: Run,
        assessed: Mapping[str, Assessment],
        refused: Mapping[str, str],
        scales: Mapping[str, Scale],
        healthy_speakers: int,
    ) -> None:
        self.assessed, self.refused, self.scales = assessed, refused, scales
        loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
        self.templates = jinja2.Environment(
            loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
        )
        self.templates.filters["share"] = lambda value: "–" if pd.isna(value) else f"{value:.2f}"
        synthetic = all(name.startswith(PREFIX) for name in run.speakers("train"))
        self.templates.globals |= {
            "synthetic": synthetic,
            "healthy": healthy,
            "healthy_speakers": healthy_speakers,
            "scales": scales,
        }

    def write(self, folder: Path, visits: Sequence[tuple[str, str]]) -> None:
        """Write all pages into a folder."""
        speakers, pairs = [], []
        for each in self.assessed.values():
            speakers.append((each, f"speakers/{safe_name(each.name)}.html"))
            self._render("speaker.html", folder / speakers[-1][1], **self._page([each]))
        for pair in visits:
            if not self.refused.keys().isdisjoint(pair):
                log.warning("%s and %s are not compared, as one was refused", *pair)
                continue
            page = self._page([self.assessed[name] for name in pair])
            pairs.append((page["title"], f"visits/{'+'.join(map(safe_name, pair))}.html"))
            self._render("speaker.html", folder / pairs[-1][1], **page)
        self._render(
            "index.html",
            folder / "index.html",
            title="Assessed speakers",
            families=next(
                (each.comparison["family"].values for each, _ in speakers if each.comparison), ()
            ),
            speakers=speakers,
            visits=pairs,
            refused=self.refused,
            heat_map=self._heat_map(),
        )

    def _render(self, template: str, path: Path, **values: Any) -> None:
        path.parent.mkdir(exist_ok=True)
        path.write_text(self.templates.get_template(template).render(values), "utf-8")

    def _page(self, speakers: list[Assessment]) -> dict[str, Any]:
        return {
            "title": " and ".join(each.name for each in speakers),
            "speakers": speakers,
            "ratings": [_rating_section(rating, speakers) for rating in self.scales],
        }

    def _heat_map(self) -> str:
        compared = [each for each in self.assessed.values() if each.comparison is not None]
        if not compared:
            return ""
        order = None
        if rating := next(iter(self.scales), None):
            scores = {each.name: each.scores[rating].value for each in compared}
            order = pd.Series(scores, name=f"predicted {rating}")
        comparison = healthy.with_bands(
            traits.joined([each.comparison for each in compared if each.comparison]),
            pd.concat([each.judged for each in compared]),
        )
        return figures.data_url(figures.trait_heat_map(comparison, order))


def _rating_section(rating: str, speakers: list[Assessment]) -> dict[str, Any]:
    scores = {each.name: each.scores[rating] for each in speakers}
    seconds = {name: score.seconds for name, score in scores.items()}
    levels = {name: score.value for name, score in scores.items()}
    points = pd.DataFrame({name: score.parts for name, score in scores.items()}).T
    # One bar for a thousand other inputs would dwarf the traits' bars.
    others = points.filter([OTHER_NEURONS, STATES])
    first, last = speakers[0].scores[rating], speakers[-1].scores[rating]
    return {
        "name": rating,
        "base": first.base,
        "change": last.value - first.value if len(speakers) > 1 else None,
        "margin": 2 * np.hypot(first.sampling_error, last.sampling_error),
        "over_time": figures.data_url(figures.scores_over_time(seconds, levels, "score")),
        "shapley": figures.data_url(figures.attributions(points.drop(columns=others.columns))),
        "others": others,
    }
