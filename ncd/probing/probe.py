"""`probe`: linear probes on each layer, scored on clusters that they have not seen."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from ncd._version import __version__
from ncd.analysis.clusters import evenly_spaced, only_samples
from ncd.analysis.grouping import Asked, Names
from ncd.analysis.inputs import read_concepts, stray_samples
from ncd.analysis.layers import Layers, matching_layers, only_layers
from ncd.concepts import Concepts
from ncd.core import budget
from ncd.core.checks import as_list, whole_number
from ncd.core.errors import NcdError, listing
from ncd.core.progress import progress_bar
from ncd.probing.folds import CLASSES, CrossValidation, SharedFolds
from ncd.probing.layer import Probed, probe_layer, sizes_of
from ncd.probing.result import Probes
from ncd.probing.scoring import Estimate
from ncd.stats.fixed import NO_DESIGN
from ncd.stats.significance import holm
from ncd.store.activations import Activations, require_activations
from ncd.store.joining import as_annotations, joined

_MOST_FOLDS = 20
_NO_ESTIMATE = Estimate(np.nan, np.nan, np.nan, np.nan)
_NO_FOLDS = {"held_out": "cannot tell", "units": 0, "folds": 0, "samples": 0, "least_p": np.nan}


def probe(
    acts: Activations,
    concepts: object,
    *,
    by: str | None = None,
    within: Names = None,
    exempt: Names = None,
    sizes: int | Iterable[int] | None = None,
    folds: int = 5,
    seed: int = 0,
    layers: Layers = None,
) -> Probes:
    """Ask whether each concept is encoded, in which layers, and over how many neurons.

    Ridge probes are fitted on the best 1, 2, 4, … and all neurons of each layer. Their neurons and
    penalties are chosen inside the training folds, and folds keep independent units whole. A trait
    of classes is tested on classes that the probe has not seen. As in `dissect`, the few samples
    that are extreme for most neurons at once are left out, and the result names them.

    Args:
        acts: The activations.
        concepts: Traits of classes, as `Concepts`, a file, a DataFrame or a plugin's name. Or
            concepts per sample, as `Annotations` or a list of columns of `acts.samples`.
        by: An independent unit, such as `"speaker"`. As in `dissect`, every recorded group is
            either held fixed or held out whole, and `notes` says which.
        within: Columns to hold fixed in any case, such as `"label"`. The means of their levels are
            removed from neurons and concepts, and samples are compared only within a level.
        exempt: Groups to ignore, as in `dissect`.
        sizes: The numbers of neurons. By default, the powers of two up to 1,024. The probe on all
            neurons is always fitted, so `sizes=[]` gives only that one.
        folds: The number of folds, from 2 to 20. A concept with fewer units on a side gets fewer.
        seed: Seeds the folds.
        layers: The layers to probe, as names or globs. By default, all.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> probes = ncd.probe(simulation.acts, simulation.concepts, sizes=[1, 4])
        >>> bool((probes.summary("layer")["score"] > 0.9).all())
        True
    """
    require_activations(acts)
    asked = Asked.of(by, within, exempt)
    if sizes is not None:
        sizes = sorted({whole_number("sizes", size, 1) for size in as_list(sizes)})
    widths = {name: acts.source(name).units for name in matching_layers(acts.layers, layers)}
    folds = whole_number("folds", folds, 2, _MOST_FOLDS)
    seed = whole_number("seed", seed, 0)
    table = read_concepts(concepts, acts)
    annotations = as_annotations(table, acts)
    budget.require(
        (8 * sum(widths.values()) + 40_000 * len(widths)) * len(annotations.names),
        f"The result for {len(annotations.names):,} concepts in {len(widths):,} layers",
        "use fewer layers or concepts",
    )
    recorded, used = len(acts), evenly_spaced(acts)
    acts = only_samples(acts, used)
    # A loud clip would outweigh all others in a fit. This pass also refuses what is not finite.
    stray = stray_samples(only_layers(acts, widths), joined(annotations, acts), acts.codes, None)
    acts = acts.without(stray)

    validation = CrossValidation(acts, table, asked, folds, seed)
    rows = [
        {"concept": each.name, "kind": "trait" if isinstance(table, Concepts) else each.kind}
        | {"metric": "r" if real else "auroc", "by": by or "item", **_NO_FOLDS, **NO_DESIGN}
        for each, real in zip(annotations.concepts, validation.real, strict=True)
    ]
    found: dict[str, dict[int, Probed]] = {layer: {} for layer in widths}
    with progress_bar("Probing", len(widths) * len(rows), "concepts") as bar:
        for shared in validation.shared_folds():
            for layer in widths:
                for concept, probed in probe_layer(acts, layer, validation, shared, sizes).items():
                    found[layer][concept] = probed
                    rows[concept] |= _described(shared) | {"least_p": probed.least_p}
                bar.update(len(shared.concepts))
    described = pd.DataFrame([row | validation.facts.get(k, {}) for k, row in enumerate(rows)])
    # Where recorded groups leave nothing to test, that is an answer, and no mistake in the call.
    if not any(found.values()) and not (
        described["confound"].any() or set(described["clusters"]) - {"", "item", by}
    ):
        place = f" within {listing(asked.within)}" * bool(asked.within)
        raise NcdError(
            f"No concept can be probed: none of {listing(annotations.names)} varies{place} with at "
            "least two independent units on each side, one to train on and one to test. Record "
            "more units, or check `by` and `within`."
        )
    by_name = {
        layer: {annotations.concepts[concept].name: own[concept] for concept in sorted(own)}
        for layer, own in found.items()
    }
    settings: dict[str, object] = {
        "by": by,
        "within": asked.stored_within,
        "exempt": list(asked.exempt),
    }
    settings |= {"sizes": sizes, "ncd": __version__}
    settings |= {"folds": folds, "seed": seed, "recorded_samples": recorded}
    settings |= {"extreme_samples": used[stray].tolist(), "samples": len(acts)}
    return Probes(
        _table=_table(by_name, described, widths, sizes),
        concepts=described,
        neurons=_neurons(by_name),
        directions={layer: _directions(own, widths[layer]) for layer, own in by_name.items()},
        settings=settings,
        provenance=acts.provenance,
        _asked=table,
    )


def _described(shared: SharedFolds) -> dict[str, object]:
    """What `Probes.concepts` says of some folds."""
    names = ["classes" if name == CLASSES else name for name in shared.grouping.clusters][:2]
    clusters, *_ = shared.grouping.clusters.values()
    return {
        "held_out": " and ".join(names),
        "units": int(clusters.max()) + 1,
        "folds": shared.folds.count,
        "samples": len(shared.samples),
    }


def _table(
    found: dict[str, dict[str, Probed]],
    concepts: pd.DataFrame,
    widths: dict[str, int],
    sizes: list[int] | None,
) -> pd.DataFrame:
    rows = []
    for layer, width in widths.items():
        untested = dict.fromkeys(sizes_of(width, sizes), _NO_ESTIMATE)
        for concept in concepts.to_dict("records"):
            own = found[layer].get(concept["concept"])
            shared = concept | {"layer": layer, "offered": own.offered if own else width}
            for size, estimate in (own.estimates if own else untested).items():
                rows.append(shared | {"size": size} | estimate._asdict())
    table = pd.DataFrame(rows)
    table["chance"] = np.where(table["metric"] == "r", 0.0, 0.5)
    table["p_value"] = np.maximum(table["tail"], table["least_p"])
    # A concept's rows all share one split of the clusters, so its luck counts once.
    least = np.minimum(table["least_p"] * concepts["least_p"].count(), 1)
    table["p_adjusted"] = np.maximum(holm(table["tail"].to_numpy()), least)
    scores = ["score", "low", "high", "chance", "p_value", "p_adjusted"]
    return table[["layer", "concept", "size", *scores, "metric", "held_out", "offered"]]


def _neurons(found: dict[str, dict[str, Probed]]) -> pd.DataFrame:
    keys = [(layer, concept) for layer, own in found.items() for concept in own]
    rankings = [found[layer][concept].ranking for layer, concept in keys]
    table = pd.DataFrame(keys, columns=["layer", "concept"])
    table = table.loc[table.index.repeat([len(each) for each in rankings])].reset_index(drop=True)
    ranks = np.concatenate([np.zeros(0, int), *(np.arange(1, len(each) + 1) for each in rankings)])
    return table.assign(rank=ranks, unit=np.concatenate([ranks[:0], *rankings]))


def _directions(found: dict[str, Probed], width: int) -> pd.DataFrame:
    frame = pd.DataFrame({concept: each.direction for concept, each in found.items()}, range(width))
    return frame.rename_axis(index="unit", columns="concept")
