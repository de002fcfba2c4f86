"""The HTML pages of `assess`, after Fig. 6 of the 2024 paper."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
import xarray as xr

from . import figures, traits
from .outputs import safe_name
from .run import Run
from .scoring import Score
from .synthetic import PREFIX

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assessment:
    """All that is known of one speaker. `comparison` is None without aligned phones."""

    name: str
    speech_seconds: float
    places: pd.DataFrame
    scores: dict[str, Score]
    comparison: xr.Dataset | None
    notes: list[str]


class Pages:
    """Writes an index, a page per speaker, and a page per pair of visits."""

    def __init__(
        self, run: Run, assessed: Mapping[str, Assessment], refused: Mapping[str, str]
    ) -> None:
        self.assessed, self.refused = assessed, refused
        self.ratings = list(next(iter(assessed.values())).scores)
        self.healthy = run.healthy
        loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
        self.templates = jinja2.Environment(
            loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
        )
        self.templates.filters["share"] = lambda value: "–" if pd.isna(value) else f"{value:.2f}"
        synthetic = all(name.startswith(PREFIX) for name in run.speakers("train"))
        self.templates.globals["synthetic"] = synthetic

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
            ratings=self.ratings,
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
            "ratings": [_rating_section(rating, speakers) for rating in self.ratings],
            **self._traits(speakers),
        }

    def _traits(self, speakers: list[Assessment]) -> dict[str, Any]:
        comparisons = [each.comparison for each in speakers if each.comparison is not None]
        if not comparisons:
            return {"traits": []}
        anps = traits.anps_table(traits.joined(comparisons))
        anps = anps[anps.min().sort_values(kind="stable").index]
        healthy = self.healthy.reindex(anps.columns)
        return {
            "traits": [
                {"name": name, "anps": anps[name], **healthy.loc[name]} for name in anps.columns
            ],
            "findings": {
                name: list(row.index[row < healthy["lowest"]]) for name, row in anps.iterrows()
            },
            "has_range": healthy["lowest"].notna().any(),
        }

    def _heat_map(self) -> str:
        compared = [each for each in self.assessed.values() if each.comparison is not None]
        if not compared:
            return ""
        order = None
        if self.ratings:
            scores = {each.name: each.scores[self.ratings[0]].value for each in compared}
            order = pd.Series(scores, name=f"predicted {self.ratings[0]}")
        comparison = traits.joined([each.comparison for each in compared if each.comparison])
        return figures.data_url(figures.trait_heat_map(comparison, order))


def _rating_section(rating: str, speakers: list[Assessment]) -> dict[str, Any]:
    scores = {each.name: each.scores[rating] for each in speakers}
    seconds = {name: score.seconds for name, score in scores.items()}
    levels = {name: score.value for name, score in scores.items()}
    points = pd.DataFrame({name: score.traits for name, score in scores.items()}).T
    first, last = speakers[0].scores[rating], speakers[-1].scores[rating]
    return {
        "name": rating,
        "base": first.base,
        "change": last.value - first.value if len(speakers) > 1 else None,
        "margin": 2 * np.hypot(first.sampling_error, last.sampling_error),
        "over_time": figures.data_url(figures.scores_over_time(seconds, levels, "score")),
        "shapley": figures.data_url(figures.attributions(points)),
    }
