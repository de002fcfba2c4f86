"""`Dissection`: what `dissect` found."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import ncd
from ncd.analysis import saved
from ncd.analysis.archive import Datasets, frame_of
from ncd.analysis.compatibility import Allow, allowed, model_faults
from ncd.analysis.notes import notes_on
from ncd.analysis.scorer import stored
from ncd.analysis.steps import detector_table
from ncd.analysis.trait_scorer import scoring_for
from ncd.concepts import Annotations, Concepts
from ncd.core import budget
from ncd.core.checks import as_list, non_negative
from ncd.core.display import Display, Shown
from ncd.core.errors import NcdError
from ncd.core.files import FilePath
from ncd.core.provenance import Provenance
from ncd.core.specs import Spec
from ncd.printing.containers import Frame
from ncd.printing.summaries import of_dissection
from ncd.reduce.block import span_of
from ncd.reduce.profile import layer_runs, representation_vectors
from ncd.stats import curves
from ncd.stats.detectors import DetectorSet, Families, Rule, top_scores
from ncd.stats.scoring import Scoring
from ncd.stats.settings import Settings
from ncd.stats.targets import Traits
from ncd.store.activations import Activations
from ncd.store.sources import read_cells

# So many rows stay in the cache while they are normalised.
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Dissection(Shown):
    """The detectors of a model, with the statistics and evidence behind them. Print it.

    Attributes:
        profile: The per-class statistics, as from `ncd.profile`, with `outlier_scaled (neuron)`.
            For annotations, it has `contrasts (neuron, concept)`, the slope of the normalised
            activation on each concept; `low`, `high`, `dead`, `means` and any `cutoffs (neuron)`;
            and `concept_known`, `concept_mean` and `concept_variance`.
        concepts: The concept table, or the annotations.
        scores: As from `ncd.score`.
        evidence: Per `(layer, family)`: `threshold`, `chance`, its 95% band `chance_low` to
            `chance_high`, `p_value`, `p_adjusted`, and the real table's count on the `tested`
            samples. Per `(layer, concept)`: chance and p, prefixed `concept_`. Per family: the
            `null`, the number of `tables` tested, whether they were all (`exact`), the
            `smallest_p` that they allow (per concept, `concept_smallest_p`),
            and the numbers of `test_samples` and `test_classes`. For annotations, also the
            `candidates (layer, family)` that pass the threshold before the rate is applied.
            A family's `design` says in a sentence what its test held fixed and counted. It moved
            `cluster_count` of `clusters`. `confound` is a fixed group that explains much of the
            family, and `passed_over` one that fixes it and was not moved. A concept rests on
            `concept_carriers` clusters, and may be `concept_explained_by` another. If it beats
            chance with no detector, its `concept_best_unit` in `concept_best_layer` has the AUROC,
            or the r with a quantity, `concept_best_strength`.
        settings: The arguments of `dissect` as they were used, and the version of ncd. `automatic`
            lists those that ncd chose, and `units` counts the independent units.
        provenance: That of the activations.
        plugins: The specs of the `"method"`, the `"scale"` and any `"null"` that was passed.
        extreme_samples: The samples that the default scale left out, as rows of `acts.samples`.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> found = ncd.dissect(simulation.acts, simulation.concepts)
        >>> len(found.detectors), found.settings["method"]
        (12, 'median_contrast')
    """

    profile: xr.Dataset
    concepts: Concepts | Annotations
    scores: xr.DataArray
    evidence: xr.Dataset
    settings: Settings
    provenance: Provenance
    plugins: dict[str, Spec]
    extreme_samples: pd.DataFrame
    # Chance against the threshold, and checksums of the data. Format 1 kept neither.
    _curve: xr.Dataset | None
    _fingerprints: xr.Dataset | None
    # The score, the scale and the bases as they were passed. A loaded one has only their specs.
    _objects: dict[str, Any] = field(default_factory=dict)

    @property
    def detectors(self) -> pd.DataFrame:
        """A row per detector: `layer, unit, family, concept, sign, score`. A copy.

        If a basis names its features, `feature` has each unit's name.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> found = ncd.dissect(simulation.acts, simulation.concepts)
            >>> found.detectors.groupby("concept").size().to_dict()
            {'concept0': 4, 'concept1': 4, 'concept2': 4}
        """
        table = detector_table(self._detected, self.scores)
        if names := {k: basis.names for k, basis in self.provenance.bases.items() if basis.names}:
            units = zip(table["layer"], table["unit"], strict=True)
            table["feature"] = [names[k][unit] if k in names else "" for k, unit in units]
        return table

    @cached_property
    def layers(self) -> dict[str, slice]:
        """For each layer, in order, its run of the `neuron` dimension.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> found = ncd.dissect(simulation.acts, simulation.concepts)
            >>> found.scores[found.layers["layer0"]].shape
            (64, 3)
        """
        return layer_runs(self.profile)

    @property
    def notes(self) -> list[str]:
        """What was left out or chosen, and what limits the evidence, in sentences.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> acts = simulation.acts.relabel(drop=["class0"])
            >>> ncd.dissect(acts, simulation.concepts).notes[0]
            "Classes in the concept table but not in the data: 'class0'."
        """
        return list(self._notes)

    @cached_property
    def _notes(self) -> list[str]:
        tested = self.profile, self.evidence, self.settings
        return list(notes_on(self.concepts, *tested, self.provenance, self.extreme_samples))

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of the scores and thresholds. Results made from this dissection carry it.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> found = ncd.dissect(simulation.acts, simulation.concepts)
            >>> ncd.compare(found, simulation.acts).attrs["dissection"] == found.fingerprint
            True
        """
        names = [*self.layers, *self._families.concepts]
        digest = hashlib.sha256(repr(names).encode())
        for array in (self.scores, self.evidence["threshold"]):
            digest.update(np.nan_to_num(array.values).tobytes())
        return digest.hexdigest()[:16]

    def summary(self, by: str = "family") -> pd.DataFrame:
        """Detector counts beside chance, per layer and `"family"` or per layer and `"concept"`.

        Returns:
            `layer, family, detectors, chance, p_value`; `p_adjusted`, which is corrected for all
            the table's rows; and the `null` that was used. By concept, also `concept`, how many
            detect its `presence` and `absence`, and its `best_unit` with its `best_score`. With
            `fdr`, also each family's `threshold` (infinite if none keeps the rate), the `best_fdr`
            in reach and its `best_threshold`; and for annotations, the `candidates` that pass the
            lowest threshold. `attrs["notes"]` holds `notes`.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> found = ncd.dissect(simulation.acts, simulation.concepts)
            >>> found.summary("concept").query("p_adjusted <= 0.05")["concept"].tolist()
            ['concept0', 'concept1', 'concept2']
        """
        if by not in ("family", "concept"):
            raise NcdError(f"`by` must be 'family' or 'concept', not {by!r}.")
        families, runs = self._families, self.layers.values()
        counts = np.array([self._detected.of_neurons(run).counts() for run in runs])
        nulls = self.evidence["null"].to_series()
        columns: dict[str, Any] = {"layer": np.array(list(self.layers), object)[:, None]}
        if by == "family":
            columns |= {"family": nulls.index.to_numpy(), "detectors": families.totals(counts)}
        else:
            columns |= {"family": families.of_concepts, "concept": np.array(families.concepts)}
            columns |= {"detectors": counts.sum(axis=-1)}
            columns |= {"presence": counts[..., 0], "absence": counts[..., 1]}
        for name in ("chance", "p_value", "p_adjusted"):
            columns[name] = self.evidence[name if by == "family" else f"concept_{name}"].values
        columns["null"] = nulls[columns["family"]].to_numpy()
        if by == "concept":
            values = self.scores.values
            best = np.array([np.abs(values[run]).argmax(axis=0) for run in runs])
            starts = np.array([[run.start] for run in runs])
            columns |= {
                "best_unit": best,
                "best_score": np.take_along_axis(values, best + starts, 0),
            }
        elif self.settings["fdr"]:
            names = ("candidates", "threshold", "best_fdr", "best_threshold")
            columns |= {k: self.evidence[k].values for k in names if k in self.evidence}
        flat = (each.ravel() for each in np.broadcast_arrays(*columns.values()))
        table = Frame(dict(zip(columns, flat, strict=True)))
        if by == "concept":
            table["best_unit"] = table["best_unit"].astype("Int64").mask(table["best_score"].isna())
        table.attrs["notes"] = self.notes
        return table

    def threshold_curve(self, thresholds: Sequence[float] | None = None) -> xr.Dataset:
        """Detector counts against the threshold, beside chance.

        Returns:
            `detectors`, `chance`, `chance_low`, `chance_high` and `p_value`, each
            `(layer, family, threshold)`. By default, 101 thresholds span the scores. The counts
            are exact. Chance and p are interpolated between 256 steps, and p is not corrected
            for the number of thresholds. For annotations they come from 39 draws, and are NaN if
            there are more than 2,048 layers × families.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> found = ncd.dissect(simulation.acts, simulation.concepts)
            >>> found.threshold_curve([0.25, 0.9])["detectors"].values.tolist()
            [[[12, 0]]]
        """
        reach = np.linspace(0, float(abs(self.scores).max()) or 1, 101)
        asked = reach if thresholds is None else as_list(thresholds)
        if not len(grid := np.unique([non_negative("thresholds", each) for each in asked])):
            raise NcdError("`thresholds` is empty. Give at least one, or None for 101 of them.")
        curve = self._curve
        if curve is None:
            curve = saved.format1_curve(self.profile, self._scoring, self.scores, self.settings)
        kept = {name: curve[name].values for name in curve}
        shape = (*self._rule.thresholds.shape, len(grid))
        found = {"detectors": np.zeros(shape, int)}
        found |= {name: np.full(shape, np.nan) for name in curves.MEASURES}
        for family, concepts in enumerate(self._families.runs.values()):
            tops = top_scores(self.scores.values.T[None, concepts])[1][0]
            for layer, neurons in enumerate(self.layers.values()):
                cell = (layer, family)
                found["detectors"][cell] = curves.count_above(tops[neurons], grid)
                for name in curves.MEASURES if kept else ():
                    step, ended = kept["step"][cell], kept["chance"][cell][-1] == 0
                    found[name][cell] = curves.read_off(kept[name][cell], step, grid, ended)
        dims = ("layer", "family", "threshold")
        labels = {dim: self.evidence[dim] for dim in dims[:2]} | {"threshold": grid}
        return xr.Dataset({name: (dims, values) for name, values in found.items()}, labels)

    def representation_vectors(self) -> xr.DataArray:
        """The paper's vector per neuron, `(neuron, feature)`: its histograms, class after class.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> found = ncd.dissect(simulation.acts, simulation.concepts)
            >>> found.representation_vectors().shape  # 12 classes of 20 bins
            (64, 240)
        """
        return representation_vectors(self.profile)

    def embed(self, acts: Activations, *, allow: Allow = ()) -> xr.DataArray:
        """The detectors' activations on the reference's scale, unclipped: `sample × neuron`.

        A neuron that detects a concept in several families appears once. `allow` is as for
        `ncd.compare`.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> found = ncd.dissect(simulation.acts, simulation.concepts)
            >>> found.embed(simulation.acts).shape
            (2000, 12)
        """
        neurons = np.unique(self._detected.members()[0])
        layers = {name: self.layers[name] for name in self.profile["layer"].values[neurons]}
        differences = allowed(model_faults(self.provenance, layers, acts), allow)
        scales = self.profile[["low", "high"]].isel(neuron=neurons)
        return _embedding(acts, scales).assign_attrs(allowed=differences)

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write one file that `ncd.load` reads. `overwrite` replaces a saved dissection only.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> found = ncd.dissect(simulation.acts, simulation.concepts)
            >>> found.save("found.ncd")
            >>> len(ncd.load("found.ncd").detectors)
            12
        """
        concepts, of_concepts, arrays = saved.packed_concepts(self.concepts)
        datasets = {
            "profile": self.profile,
            "scores": self.scores.to_dataset(),
            "evidence": self.evidence,
            "extreme_samples": self.extreme_samples.to_xarray(),
            "curve": self._curve,
            "fingerprints": self._fingerprints,
        }
        present = {name: each for name, each in datasets.items() if each is not None}
        facts = {
            "concepts": concepts,
            "settings": self.settings,
            "provenance": dict(self.provenance),
            "plugins": {name: asdict(spec) for name, spec in self.plugins.items()},
        }
        saved.ARCHIVE.write(path, facts, present | of_concepts, overwrite, **arrays)

    def report(self, path: FilePath, **options: Any) -> None:
        """Write one HTML file that works offline. `ncd.report.write_report` lists the options.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> found = ncd.dissect(simulation.acts, simulation.concepts)
            >>> found.report("found.html", acts=simulation.acts)
        """
        ncd.report.write_report(self, path, **options)

    @cached_property
    def _families(self) -> Families:
        return Families.sorting(self.concepts.names, self.concepts.families)[0]

    @cached_property
    def _traits(self) -> Traits:
        assert isinstance(self.concepts, Concepts)
        return Traits.of(self.concepts, self.profile["label"].values)

    @cached_property
    def _rule(self) -> Rule:
        return Rule(self._families, self.evidence["threshold"].values)

    @cached_property
    def _detected(self) -> DetectorSet:
        return self._rule.detect(self.scores.values.T, self._layer_numbers)

    @property
    def _layer_numbers(self) -> np.ndarray:
        return np.cumsum(self.profile["unit"].values == 0) - 1

    def _plugin(self, setting: str, seam: str) -> Any:
        given = self._objects.get(setting)
        return self.plugins[setting].load(seam) if given is None else given

    @cached_property
    def _scoring(self) -> Scoring:
        """The score. It must give the stored scores, as a name can come to mean other code."""
        scoring, reads = scoring_for(self._plugin("method", "scores"), self._traits, self.profile)
        if reads <= set(self.profile) or self._curve is None:
            best = int(np.nan_to_num(np.abs(self.scores.values)).max(axis=1).argmax())
            some = slice(max(best - 15, 0), best + 1)
            again = scoring.scores(stored(self.profile).of_neurons(some))[0]
            if not np.allclose(again.T, self.scores.values[some], 1e-6, 1e-9, equal_nan=True):
                raise NcdError(
                    f"The score {self.settings['method']!r} here is not the one that made this "
                    "dissection, as it gives other scores. Dissect again, with your own score."
                )
        return scoring

    def _display(self) -> Display:
        summaries = self.summary(), self.summary("concept")
        return of_dissection(self.profile, self.settings, *summaries)


def load(path: FilePath) -> Dissection:
    """Read a dissection that `Dissection.save` wrote. No code in the file is run.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> found = ncd.dissect(simulation.acts, simulation.concepts)
        >>> found.save("saved.ncd")
        >>> ncd.load("saved.ncd").fingerprint == found.fingerprint
        True
    """
    return saved.ARCHIVE.read(path, _unpacked)


def _unpacked(
    manifest: dict[str, Any], datasets: Datasets, array: Callable[[str], np.ndarray]
) -> Dissection:
    if manifest["format"] == 1:
        saved.upgrade_format1(manifest, datasets)
    if manifest["format"] <= 2:
        saved.upgrade_format2(manifest, datasets)
    return Dissection(
        profile=datasets["profile"],
        concepts=saved.unpacked_concepts(manifest["concepts"], datasets, array),
        scores=datasets["scores"]["score"].assign_attrs(method=manifest["settings"]["method"]),
        evidence=datasets["evidence"],
        settings=manifest["settings"],
        provenance=Provenance.from_stored(manifest["provenance"]),
        plugins={name: Spec(**spec) for name, spec in manifest["plugins"].items()},
        extreme_samples=frame_of(datasets["extreme_samples"]),
        _curve=datasets.get("curve"),
        _fingerprints=datasets.get("fingerprints"),
    )


def _embedding(acts: Activations, scales: xr.Dataset) -> xr.DataArray:
    """`sample × neuron`, for the neurons that `scales` lists in order, with `low` and `high`."""
    layers, units, low, high = (scales[name].values for name in ("layer", "unit", "low", "high"))
    itemsize = max((acts.source(layer).itemsize for layer in set(layers)), default=4)
    budget.require(
        itemsize * len(acts) * (len(units) + 192),
        f"Embedding {len(acts):,} samples in {len(units):,} detectors",
        "embed a selection at a time",
    )
    values = np.empty((len(acts), len(units)), f"f{itemsize}")
    rows = acts.source_rows()
    for layer in pd.unique(layers):
        source, places = acts.source(layer), np.flatnonzero(layers == layer)
        tiles = units[places] // source.tile
        for own in (places[tiles == tile] for tile in np.unique(tiles)):
            raw = read_cells(source, rows, units[own])
            acts.require_finite(layer, raw, rows)
            columns, span = slice(own[0], own[-1] + 1), span_of(low[own], high[own])
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                some = slice(first, first + _ROWS_AT_ONCE)
                values[some, columns] = (raw[some] - low[own]) / span
    labels = {"layer": ("neuron", layers), "unit": ("neuron", units)}
    return xr.DataArray(values, labels, ("sample", "neuron"), "embedding")


def require_dissection(found: object) -> None:
    """Refuse anything but a `Dissection`."""
    if not isinstance(found, Dissection):
        raise NcdError(
            f"Expected a Dissection, from ncd.dissect or ncd.load, not {type(found).__name__}."
        )
