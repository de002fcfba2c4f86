"""`Probes`: the result of `probe`."""

from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
import xarray as xr

from ncd.analysis.archive import Archive, Datasets, frame_of
from ncd.core.checks import whole_number
from ncd.core.errors import NcdError, listing, unknown
from ncd.core.files import FilePath
from ncd.core.names import printable
from ncd.core.provenance import Provenance
from ncd.method.significance import LEVEL

ARCHIVE = Archive("saved probes", "ncd_probes", 1)
_TABLES = ("_table", "concepts", "neurons")
METRICS = {"auroc": "AUROC", "r": "r"}
_SHOWN = 30
# A probe is nearly as good as the best if it has this share of that one's lead over chance.
_NEARLY = 0.95
_HEADINGS = (
    "concept",
    "layer",
    "neurons",
    "score (95% interval)",
    "adjusted p",
    "enough",
    "held out",
)


@dataclass(frozen=True, eq=False, repr=False)
class Probes:
    """How well linear probes read each concept from each layer. It comes from `ncd.probe`.

    Attributes:
        concepts: A row per concept: its `kind`, its `metric`, the independent unit `by`, what was
            `held_out`, the numbers of those `units`, of `folds` and of `samples`, and the `least_p`
            that the units allow.
        neurons: For each `layer` and `concept`, the best `unit` of each `rank`, chosen on all
            samples. The probe of size k has the ranks 1 to k.
        directions: For each layer, a `unit × concept` frame of the widest probes' weights, fitted
            on all samples. `activations @ frame` is their prediction, up to a constant.
        settings: The arguments, the version, the numbers of `samples` and `recorded_samples`, and
            the `extreme_samples` that were left out, as rows of `acts.samples`.
        provenance: How the activations were made.
    """

    _table: pd.DataFrame
    concepts: pd.DataFrame
    neurons: pd.DataFrame
    directions: dict[str, pd.DataFrame]
    settings: dict[str, Any]
    provenance: Provenance

    @property
    def layers(self) -> list[str]:
        """The layers' names, in order."""
        return list(self.directions)

    def summary(self, per: str = "size") -> pd.DataFrame:
        """The held-out scores, with their 95% intervals, chance levels and p-values.

        `metric` is `"auroc"` or `"r"`. `p_adjusted` is the family-wise error over all probes.
        `held_out` names what the probe had not seen. `offered` is the number of neurons that it
        could choose from, which is less than all only in a very wide layer.

        Args:
            per: `"size"` for every probe. `"layer"` for the widest probe of each layer and concept.
                `"concept"` for each concept's best probe, among those that beat chance if any do,
                with the fewest neurons that are `enough` for 95% of its lead over chance. Being
                the best of several, that score is a little high.
        """
        if per not in ("size", "layer", "concept"):
            raise unknown("kind of summary", per, ("size", "layer", "concept"))
        table = self._table
        if per == "size":
            return table.copy()
        if per == "layer":
            return table.drop_duplicates(["layer", "concept"], keep="last", ignore_index=True)
        ranked = table.assign(passes=table["p_adjusted"] <= LEVEL)
        ranked = ranked.sort_values(["passes", "score", "size"], ascending=False)
        best = ranked.drop_duplicates("concept").set_index("concept")
        best = best.reindex(self.concepts["concept"]).reset_index()[table.columns]
        both = table.merge(best, on=["layer", "concept"], suffixes=("", "_best"))
        near = both["score"] - both["chance"] >= _NEARLY * (both["score_best"] - both["chance"])
        enough = both[near & (both["p_adjusted_best"] <= LEVEL)].groupby("concept")["size"].min()
        return best.assign(enough=best["concept"].map(enough).astype("Int64"))

    def best_neurons(self, layer: str, concept: str, size: int) -> list[int]:
        """The units of the probe of that size on all samples, the best first."""
        if layer not in self.layers:
            raise unknown("probed layer", layer, self.layers)
        if concept not in self.directions[layer]:
            raise unknown("probed concept", concept, self.directions[layer].columns)
        own = self.neurons[(self.neurons["layer"] == layer) & (self.neurons["concept"] == concept)]
        if whole_number("size", size, 1) > len(own):
            raise NcdError(
                f"Only the best {len(own):,} neurons of {layer!r} were ranked. Probe with a larger "
                "size in `sizes`, or take the weights of all neurons from `directions`."
            )
        return list(own["unit"].iloc[:size].tolist())

    @property
    def notes(self) -> list[str]:
        """What a reader must know before trusting the scores, in sentences."""
        concepts, settings = self.concepts, self.settings
        told = concepts["folds"] > 0
        cases = {
            "No class could be held out for {}, as a side has only one, or each class lies in one "
            "unit. Where classes were seen in training, a high score says only that they can be "
            "told apart.": told
            & (concepts["kind"] == "trait")
            & ~concepts["held_out"].str.startswith("classes"),
            f"There are fewer than {settings['folds']} folds for {{}}, as a side has fewer "
            "units.": told & (concepts["folds"] < settings["folds"]),
            "With so few units, no probe of {} can reach p ≤ 0.05.": concepts["least_p"] > LEVEL,
            "With so few units and so many concepts, no probe of {} can reach an adjusted p ≤ "
            "0.05. Probe fewer concepts at once.": concepts["least_p"].between(
                LEVEL / told.sum(), LEVEL, inclusive="right"
            ),
        }
        notes = [
            f"Cannot tell for {listing(own['concept'])}: a probe needs both sides of a concept in "
            f"at least two independent units, here {by!r}, that it can compare within a fold."
            for by, own in concepts[~told].groupby("by")
        ]
        notes += [
            text.format(listing(concepts["concept"][found]))
            for text, found in cases.items()
            if found.any()
        ]
        if settings["by"] is None:
            chosen = concepts[told & ~concepts["held_out"].str.fullmatch("(classes|item| and )+")]
            notes += [
                f"Folds hold out {held!r} for {listing(own['concept'])}, as its samples are not "
                "independent."
                for held, own in chosen.groupby("held_out")
            ]
        widest = self.summary("layer")
        if len(narrowed := widest[widest["offered"] < widest["size"]]):
            notes.append(
                f"The layers {listing(narrowed['layer'].unique())} are too wide to fit whole. Each "
                f"fold kept the {narrowed['offered'].min():,} or more neurons that correlate best "
                "with a concept on its training samples."
            )
        if stray := settings["extreme_samples"]:
            notes.append(
                f"The samples {listing(stray)} are extreme for most neurons at once, and were left "
                "out. Check their inputs."
            )
        if settings["samples"] + len(stray) < settings["recorded_samples"]:
            notes.append(
                f"The probes use {settings['samples']:,} of the {settings['recorded_samples']:,} "
                "samples, evenly spaced within each class."
            )
        return notes

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write one `.npz` file of plain data, which `Probes.load` reads."""
        datasets = {name: getattr(self, name).to_xarray() for name in _TABLES}
        for index, frame in enumerate(self.directions.values()):
            weights = xr.DataArray(frame.to_numpy(), {"concept": list(frame)}, ("unit", "concept"))
            datasets[f"directions{index}"] = weights.to_dataset(name="weights")
        facts = {
            "layers": self.layers,
            "settings": self.settings,
            "provenance": dict(self.provenance),
        }
        ARCHIVE.write(path, facts, datasets, overwrite)

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read what `save` wrote. No code in the file is run."""

        def build(manifest: dict[str, Any], datasets: Datasets, _array: object) -> Any:
            own = (datasets[f"directions{i}"]["weights"] for i in range(len(manifest["layers"])))
            directions = {
                layer: pd.DataFrame(
                    each.values, columns=each["concept"].values.tolist()
                ).rename_axis(index="unit", columns="concept")
                for layer, each in zip(manifest["layers"], own, strict=True)
            }
            table, concepts, neurons = (frame_of(datasets[name]) for name in _TABLES)
            made = Provenance.from_stored(manifest["provenance"])
            return cls(table, concepts, neurons, directions, manifest["settings"], made)

        loaded: Self = ARCHIVE.read(path, build)
        return loaded

    def __repr__(self) -> str:
        best, within = self.summary("concept"), self.settings["within"]
        title = (
            f"Probes of {len(best):,} concept{'s' * (len(best) > 1)} in {len(self.layers):,} "
            f"layer{'s' * (len(self.layers) > 1)}, on {self.settings['samples']:,} samples"
        )
        rows = [_HEADINGS]
        for row in best.head(_SHOWN).to_dict("records"):
            if pd.isna(row["score"]):
                rows.append((row["concept"], "", "", "cannot tell", "", "", ""))
                continue
            score = f"{METRICS[row['metric']]} {row['score']:.2f}"
            score += f" ({row['low']:.2f} to {row['high']:.2f})"
            p = "< 0.001" if row["p_adjusted"] < 0.001 else f"{row['p_adjusted']:.3f}"
            enough = "" if pd.isna(row["enough"]) else f"{row['enough']:,}"
            size = f"{row['size']:,}"
            rows.append((row["concept"], row["layer"], size, score, p, enough, row["held_out"]))
        cells = [list(map(printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        lines += [f"and {len(best) - _SHOWN:,} more: see summary()"] * (len(best) > _SHOWN)
        lines += ["These are the best probes. 'enough' neurons give 95% of the lead over chance."]
        lines += [f"Note: {printable(note)}" for note in self.notes]
        return "\n  ".join([title + ("" if within is None else f", within {within!r}"), *lines])


def require_probes(probes: object) -> None:
    """Refuse anything but `Probes`."""
    if not isinstance(probes, Probes):
        raise NcdError(f"Expected Probes, from ncd.probe, not {type(probes).__name__}.")
