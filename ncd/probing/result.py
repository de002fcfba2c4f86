"""`Probes`: the result of `probe`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
import xarray as xr

from ncd.analysis.archive import Archive, Datasets, frame_of
from ncd.analysis.compatibility import Allow
from ncd.analysis.saved import packed_concepts, unpacked_concepts
from ncd.concepts import Annotations, Concepts
from ncd.core.checks import whole_number
from ncd.core.display import Display, Shown
from ncd.core.errors import NcdError, listing, unknown
from ncd.core.files import FilePath
from ncd.core.provenance import Provenance
from ncd.printing.containers import Frame
from ncd.printing.summaries import of_probes
from ncd.printing.words import design_sentences
from ncd.probing.groups import Fitted, scores_by_group
from ncd.stats.fixed import NO_DESIGN
from ncd.stats.significance import LEVEL
from ncd.store.activations import Activations

ARCHIVE = Archive("saved probes", "ncd_probes", 1)
_TABLES = ("_table", "concepts", "neurons")
METRICS = {"auroc": "AUROC", "r": "r"}
# A probe is nearly as good as the best if it has this share of that one's lead over chance.
_NEARLY = 0.95


@dataclass(frozen=True, eq=False, repr=False)
class Probes(Shown):
    """How well linear probes read each concept from each layer. It comes from `ncd.probe`.

    Attributes:
        concepts: A row per concept: its `kind`, its `metric`, the independent unit `by`, what was
            `held_out`, the numbers of those `units`, of `folds` and of `samples`, and the `least_p`
            that the units allow. `design` and the columns after it are as in `Dissection.evidence`.
        neurons: For each `layer` and `concept`, the best `unit` of each `rank`, chosen on all
            samples. The probe of size k has the ranks 1 to k.
        directions: For each layer, a `unit × concept` frame of the widest probes' weights, fitted
            on all samples. `activations @ frame` is their prediction, up to a constant.
        settings: The arguments, the version, the numbers of `samples` and `recorded_samples`, and
            the `extreme_samples` that were left out, as rows of `acts.samples`.
        provenance: How the activations were made.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> probes = ncd.probe(simulation.acts, simulation.concepts, sizes=[1, 4])
        >>> probes.directions["layer0"].shape
        (64, 3)
    """

    _table: pd.DataFrame
    concepts: pd.DataFrame
    neurons: pd.DataFrame
    directions: dict[str, pd.DataFrame]
    settings: dict[str, Any]
    provenance: Provenance
    # The concepts as they were given. Version 0.2.0 did not save them.
    _asked: Concepts | Annotations | None = None

    @property
    def layers(self) -> list[str]:
        """The layers' names, in order.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> probes = ncd.probe(simulation.acts, simulation.concepts, sizes=[1, 4])
            >>> probes.layers
            ['layer0']
        """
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

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> probes = ncd.probe(simulation.acts, simulation.concepts, sizes=[1, 4])
            >>> probes.summary().query("concept == 'concept0'")["size"].tolist()
            [1, 4, 64]
        """
        if per not in ("size", "layer", "concept"):
            raise unknown("kind of summary", per, ("size", "layer", "concept"))
        table = Frame(self._table)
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
        """The units of the probe of that size on all samples, the best first.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> probes = ncd.probe(simulation.acts, simulation.concepts, sizes=[1, 4])
            >>> planted = simulation.planted.query("concept == 'concept0'")["unit"]
            >>> sorted(probes.best_neurons("layer0", "concept0", 4)) == planted.tolist()
            True
        """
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
        """What a reader must know before trusting the scores, in sentences.

        Example:
            >>> simulation = ncd.testing.simulate(classes=8)
            >>> probes = ncd.probe(simulation.acts, simulation.concepts, sizes=[])
            >>> "There are fewer than 5 folds" in probes.notes[0]
            True
        """
        concepts, settings = self.concepts, self.settings
        told = concepts["folds"] > 0
        least, saw_classes = concepts["least_p"], ~concepts["held_out"].str.startswith("classes")
        cases = [
            (
                told & (concepts["kind"] == "trait") & saw_classes,
                "No class could be held out for {}, as one side has a single class, or each class "
                "lies in a single independent unit. The probe saw all classes in training, so a "
                "high score says only that they can be told apart.",
            ),
            (
                told & (concepts["folds"] < settings["folds"]),
                f"There are fewer than {settings['folds']} folds for {{}}, as one side has too few "
                "independent units to put one in each fold.",
            ),
            (least > LEVEL, "With so few independent units, no probe of {} can reach p ≤ 0.05."),
            (
                least.between(LEVEL / told.sum(), LEVEL, inclusive="right"),
                "With so few independent units and so many concepts, no probe of {} can reach an "
                "adjusted p ≤ 0.05. Probe fewer concepts at once.",
            ),
        ]
        notes = [
            f"Cannot tell for {listing(own['concept'])}: a probe needs both sides of a concept in "
            f"at least two independent units, here {by!r}, that it can compare within a fold."
            for by, own in concepts[~told].groupby("by")
        ]
        notes += [
            text.format(listing(concepts["concept"][found])) for found, text in cases if found.any()
        ]
        notes += design_sentences(concepts.set_index("concept")["design"], settings["exempt"])
        widest = self.summary("layer")
        if len(narrowed := widest[widest["offered"] < widest["size"]]):
            notes.append(
                f"The layers {listing(narrowed['layer'].unique(), 3)} are too wide for a probe on "
                f"all their neurons. Each fold kept the {narrowed['offered'].min():,} or more that "
                "correlate best with a concept on its training samples."
            )
        if stray := settings["extreme_samples"]:
            notes.append(
                f"Samples left out for being extreme for most neurons at once: {listing(stray)}. "
                "Look up their inputs in those rows of `acts.samples`."
            )
        if settings["samples"] + len(stray) < settings["recorded_samples"]:
            notes.append(
                f"The probes use {settings['samples']:,} of the {settings['recorded_samples']:,} "
                "samples, evenly spaced within each class."
            )
        return notes

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write one `.npz` file of plain data, which `Probes.load` reads.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> probes = ncd.probe(simulation.acts, simulation.concepts, sizes=[1, 4])
            >>> probes.save("probes.npz")
        """
        datasets = {name: getattr(self, name).to_xarray() for name in _TABLES}
        for index, frame in enumerate(self.directions.values()):
            weights = xr.DataArray(frame.to_numpy(), {"concept": list(frame)}, ("unit", "concept"))
            datasets[f"directions{index}"] = weights.to_dataset(name="weights")
        facts: dict[str, Any] = {
            "layers": self.layers,
            "settings": self.settings,
            "provenance": dict(self.provenance),
        }
        arrays: dict[str, Any] = {}
        if self._asked is not None:
            facts["asked"], of_concepts, arrays = packed_concepts(self._asked)
            datasets |= of_concepts
        ARCHIVE.write(path, facts, datasets, overwrite, **arrays)

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read what `save` wrote. No code in the file is run.

        Example:
            >>> simulation = ncd.testing.simulate()
            >>> probes = ncd.probe(simulation.acts, simulation.concepts, sizes=[1, 4])
            >>> probes.save("saved.npz")
            >>> ncd.Probes.load("saved.npz").layers
            ['layer0']
        """

        def build(manifest: dict[str, Any], datasets: Datasets, array: Callable[[str], Any]) -> Any:
            own = (datasets[f"directions{i}"]["weights"] for i in range(len(manifest["layers"])))
            directions = {
                layer: pd.DataFrame(
                    each.values, columns=each["concept"].values.tolist()
                ).rename_axis(index="unit", columns="concept")
                for layer, each in zip(manifest["layers"], own, strict=True)
            }
            table, concepts, neurons = (frame_of(datasets[name]) for name in _TABLES)
            made = Provenance.from_stored(manifest["provenance"])
            asked = manifest.get("asked") and unpacked_concepts(manifest["asked"], datasets, array)
            # Version 0.2.0 kept no design.
            concepts = concepts.assign(**{k: v for k, v in NO_DESIGN.items() if k not in concepts})
            settings = {"exempt": []} | manifest["settings"]
            return cls(table, concepts, neurons, directions, settings, made, asked)

        loaded: Self = ARCHIVE.read(path, build)
        return loaded

    def _compare(
        self, acts: Activations, by: str | None, annotations: object, allow: Allow
    ) -> xr.Dataset:
        """What `ncd.compare` gives for probes."""
        best = self.summary("layer").sort_values("score", ascending=False, kind="stable")
        facts = self.concepts.set_index("concept").replace({"metric": METRICS})
        facts["layer"] = best.drop_duplicates("concept").set_index("concept")["layer"]
        fitted = Fitted(
            self.directions, facts, self._asked, self.settings["within"], self.provenance
        )
        return scores_by_group(fitted, acts, by, annotations, allow)

    def _display(self) -> Display:
        best = self.summary("concept").replace({"metric": METRICS})
        return of_probes(best, self.layers, self.settings, self.notes)


def require_probes(probes: object) -> None:
    """Refuse anything but `Probes`."""
    if not isinstance(probes, Probes):
        raise NcdError(f"Expected Probes, from ncd.probe, not {type(probes).__name__}.")
