"""`Dissection`: what `dissect` found."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis import display, saved
from ncd.analysis.chance import beside_chance
from ncd.analysis.detectors import detect
from ncd.analysis.notes import notes
from ncd.analysis.permutations import RandomTables
from ncd.analysis.scores import Scoring
from ncd.concepts import Concepts
from ncd.core import budget
from ncd.core.errors import NcdError, NcdWarning, listing
from ncd.core.provenance import Provenance
from ncd.core.threads import one_blas_thread
from ncd.reduce.block import span_of
from ncd.reduce.profile import representation_vectors
from ncd.reduce.reducers import QuantileScale
from ncd.store.activations import Activations, require_activations
from ncd.store.sources import read_cells


@dataclass(frozen=True, eq=False, repr=False)
class Dissection:
    """The detectors of a model, with the statistics and evidence behind them. Print it.

    Attributes:
        profile: The per-class statistics, as from `ncd.profile`, with `outlier_scaled (neuron)`.
        concepts: The concept table.
        scores: As from `ncd.score`.
        evidence: Per `(layer, family)`: `threshold`, `chance`, its 95% band `chance_low` to
            `chance_high`, and `p_value`. Per `(layer, concept)`: the same, prefixed `concept_`.
            Per family: the number of `tables` tested, whether they were all (`exact`), and the
            `smallest_p` that they allow.
        settings: The arguments of `dissect`, and the version of ncd.
        provenance: That of the activations.
    """

    profile: xr.Dataset
    concepts: Concepts
    scores: xr.DataArray
    evidence: xr.Dataset
    settings: dict[str, Any]
    provenance: dict[str, Any]
    # The score and the scale as they were passed. A loaded dissection has only their names.
    _objects: dict[str, Any] = field(default_factory=dict)

    @property
    def detectors(self) -> pd.DataFrame:
        """A row per detector: `layer, unit, family, concept, sign, score`. A copy."""
        return self._detectors.copy()

    @cached_property
    def _detectors(self) -> pd.DataFrame:
        return detect(self.scores, self.evidence["threshold"])

    @cached_property
    def layers(self) -> dict[str, slice]:
        """For each layer, in order, its run of the `neuron` dimension."""
        return layer_runs(self.profile)

    @property
    def notes(self) -> list[str]:
        """What was left out, and what a reader should know, in sentences."""
        return notes(self)

    def summary(self, by: str = "family") -> pd.DataFrame:
        """Detector counts beside chance, per layer and `"family"` or per layer and `"concept"`.

        Returns:
            `layer, family, detectors, chance, p_value`. By concept, also `concept` and how many
            detect its `presence` and `absence`. With `fdr`, also each `threshold` (infinite if
            none reaches the rate), the `best_fdr` in reach and its `best_threshold`.
            `attrs["notes"]` holds `notes`.
        """
        if by not in ("family", "concept"):
            raise NcdError(f"`by` is 'family' or 'concept', not {by!r}.")
        prefix = "concept_" if by == "concept" else ""
        table = self.evidence[prefix + "chance"].to_series().rename("chance").to_frame()
        table["p_value"] = self.evidence[prefix + "p_value"].to_series()
        kinds = {"detectors": self.detectors}
        if by == "concept":
            kinds |= {name: self.detectors.query(f"sign == {sign}") for name, sign in _SIDES}
        for place, (name, rows) in enumerate(kinds.items()):
            table.insert(
                place, name, rows.groupby(["layer", by]).size().reindex(table.index, fill_value=0)
            )
        if self.settings["fdr"] and by == "family":
            for name in ("threshold", "best_fdr", "best_threshold"):
                table[name] = self.evidence[name].to_series()
        table = table.reset_index()
        if by == "concept":
            table.insert(1, "family", np.tile(self.scores["family"].values, len(self.layers)))
        table.attrs["notes"] = self.notes
        return table

    def threshold_curve(self, thresholds: Sequence[float] | None = None) -> xr.Dataset:
        """Detector counts against the threshold, beside chance.

        Returns:
            `detectors`, `chance`, `chance_low`, `chance_high` and `p_value`, each
            `(layer, family, threshold)`. By default, 101 thresholds span the scores.
        """
        reach = np.linspace(0, float(abs(self.scores).max()) or 1, 101)
        grid = np.unique(np.array(reach if thresholds is None else thresholds, float))
        scoring, draws = self.scoring(), self.settings["permutations"] or 99
        cells = []
        for family in scoring.families:
            tables = RandomTables(scoring, family, draws, self.settings["seed"])
            for neurons in self.layers.values():
                with one_blas_thread():
                    counts = tables.by_threshold(neurons, grid)
                cells.append(
                    {"detectors": counts[0], **beside_chance(counts, counts, tables.exact)}
                )
        dims, shape = ("family", "layer", "threshold"), (-1, len(self.layers), len(grid))
        curves = {name: (dims, np.reshape([c[name] for c in cells], shape)) for name in cells[0]}
        labels = {"layer": self.evidence["layer"], "family": self.evidence["family"]}
        return xr.Dataset(curves, {**labels, "threshold": grid}).transpose("layer", ...)

    def representation_vectors(self) -> xr.DataArray:
        """The paper's vector per neuron, `(neuron, feature)`: its histograms, class after class."""
        return representation_vectors(self.profile)

    def embed(self, acts: Activations) -> xr.DataArray:
        """The detectors' activations on the reference's scale, unclipped: `sample × neuron`.

        A neuron that detects a concept in several families appears once.
        """
        neurons = self.detectors[["layer", "unit"]].drop_duplicates()
        layers = list(neurons["layer"].unique())
        self.check_same_model(acts, layers)
        itemsize = max((acts.source(layer).itemsize for layer in layers), default=4)
        budget.require(
            itemsize * len(acts) * (len(neurons) + 192),
            f"Embedding {len(acts):,} samples in {len(neurons):,} detectors",
            "embed a selection at a time",
        )
        values = np.empty((len(acts), len(neurons)), f"f{itemsize}")
        rows, scales = acts.source_rows(), self.scales()
        for layer in layers:
            source, columns = acts.source(layer), np.flatnonzero(neurons["layer"] == layer)
            units = neurons["unit"].to_numpy()[columns]
            for tile in np.unique(units // source.tile):
                own = units // source.tile == tile
                raw = read_cells(source, rows, units[own])
                if not np.isfinite(raw).all():
                    sample = acts.describe_row(rows[np.isfinite(raw).all(axis=1).argmin()])
                    raise NcdError(f"Layer {layer!r} is NaN or infinite at {sample}.")
                low, high = (edge[units[own]] for edge in scales[layer])
                shifted = raw - low
                shifted /= span_of(low, high)
                values[:, columns[own][0] : columns[own][-1] + 1] = shifted
        labels = {name: ("neuron", neurons[name].to_numpy()) for name in neurons.columns}
        return xr.DataArray(values, labels, ("sample", "neuron"), "embedding")

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one file that `ncd.load` reads. `overwrite` replaces a saved dissection only."""
        datasets = {
            "profile": self.profile,
            "scores": self.scores.to_dataset(),
            "evidence": self.evidence,
        }
        facts = {"settings": self.settings, "provenance": dict(self.provenance)}
        saved.write(path, datasets, self.concepts, facts, overwrite=overwrite)

    def report(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write one HTML file that works offline. `ncd.report.write_report` lists the options."""
        from ncd.report import write_report

        write_report(self, path, **options)

    def plugin(self, setting: str) -> Any:
        """The `"method"` or the `"scale"`, as a name or as the object that was passed."""
        name = self.settings[setting]
        level = re.fullmatch(r"QuantileScale\(quantile=([0-9.]+)\)", name)
        return self._objects.get(setting, QuantileScale(float(level[1])) if level else name)

    def scoring(self) -> Scoring:
        """The score and the concept table, lined up with the profile."""
        return Scoring(self.profile, self.concepts, self.plugin("method"))

    def scales(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each layer's `low` and `high`."""
        low, high = self.profile["low"].values, self.profile["high"].values
        return {layer: (low[neurons], high[neurons]) for layer, neurons in self.layers.items()}

    def check_same_model(self, acts: Activations, layers: Sequence[str]) -> None:
        """Refuse activations that lack these layers; warn if another model or view made them."""
        require_activations(acts)
        if missing := [layer for layer in layers if layer not in acts.layers]:
            raise NcdError(f"The activations lack the dissected layers {listing(missing)}.")
        for layer in layers:
            units, wanted = (
                acts.source(layer).units,
                self.layers[layer].stop - self.layers[layer].start,
            )
            if units != wanted:
                raise NcdError(
                    f"Layer {layer!r} has {units} units here, and {wanted} in the dissection."
                )
        if acts.provenance.weights and self.provenance.weights:
            made = [
                (p["weights"], [p["views"][layer].split(":")[0] for layer in layers])
                for p in (acts.provenance, self.provenance)
            ]
            if made[0] != made[1]:
                what = "weights" if made[0][0] != made[1][0] else "views"
                warnings.warn(
                    f"These activations were recorded with other {what} than the dissection's, "
                    "so a difference between them need not come from the inputs.",
                    NcdWarning,
                    stacklevel=3,
                )

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)


_SIDES = (("presence", 1), ("absence", -1))


def load(path: str | os.PathLike[str]) -> Dissection:
    """Read a dissection that `Dissection.save` wrote. No code in the file is run."""
    datasets, concepts, facts = saved.read(path)
    scores = datasets["scores"]["score"].assign_attrs(method=facts["settings"]["method"])
    return Dissection(
        datasets["profile"],
        concepts,
        scores,
        datasets["evidence"],
        facts["settings"],
        Provenance.from_stored(facts["provenance"]),
    )


def layer_runs(profile: xr.Dataset) -> dict[str, slice]:
    """For each layer, its run of a profile's neurons."""
    starts = np.flatnonzero(profile["unit"].values == 0).tolist()
    stops = [*starts[1:], profile.sizes["neuron"]]
    names = profile["layer"].values[starts]
    return {str(name): slice(*run) for name, *run in zip(names, starts, stops, strict=True)}


def require_dissection(found: object) -> None:
    """Refuse anything but a `Dissection`."""
    if not isinstance(found, Dissection):
        raise NcdError(
            f"Expected a Dissection, from ncd.dissect or ncd.load, not {type(found).__name__}."
        )
