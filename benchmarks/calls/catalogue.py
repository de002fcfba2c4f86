"""The calls and commands. Each entry's name begins with the public name that it times."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import ncd
from benchmarks.calls.lab import COLUMNS, LAYERS, UNITS, Lab

Calls = Iterator[tuple[str, Callable[[], Any]]]
_LAB = "benchmarks.calls.lab:model benchmarks.calls.lab:batches"
# Each may read what an earlier one wrote.
COMMANDS = [
    f"layers {_LAB}",
    f"record {_LAB} -l 1 -l 3 -o cli.zarr --overwrite",
    "info cli.zarr",
    "verify cli.zarr",
    "dissect cli.zarr traits.csv --threshold 0.12 --out cli.ncd --overwrite",
    "explain cli.zarr loud,style",
    "probe cli.zarr loud,pitch",
    "compare cli.ncd cli.zarr --by speaker --reference cli.zarr",
    "report cli.ncd --reference cli.zarr --out cli.html --overwrite",
    "plugins",
    "demo --overwrite",
]


def on_recordings(lab: Lab) -> Calls:
    """The calls that make or read activations. What comes before a `yield` is not timed."""
    model, batches, acts = lab.model, lab.batches, lab.acts
    yield "record", partial(ncd.record, model, batches, LAYERS, **lab.into("again.zarr"))
    yield "record_by_grid", partial(ncd.record_by_grid, model, batches, "1", **lab.into("grid"))
    yield "Activations[layer].values", lambda: acts["1"].values
    yield "Activations.samples", lambda: acts.select(np.ones(len(acts), bool)).samples
    yield "Activations.select", partial(acts.select, np.arange(len(acts)) % 2 == 0)
    yield "Activations.relabel", partial(acts.relabel, drop=["0"])
    basis = np.random.default_rng(0).normal(size=(UNITS, 100))
    yield "Activations.project, then profile", lambda: ncd.profile(acts.project({"3": basis}))
    yield "profile", partial(ncd.profile, acts)
    yield "top_samples", partial(ncd.top_samples, acts, "3", range(20))
    for method in (None, "pearson", "auroc"):
        own = partial(ncd.dissect, acts, lab.concepts, method=method)
        yield f"dissect, traits{f', {method}' * bool(method)}", own
    yield "dissect, traits, fdr", partial(ncd.dissect, acts, lab.concepts, fdr=0.05)
    yield "dissect, traits, by speaker", partial(ncd.dissect, acts, lab.concepts, by="speaker")
    yield "dissect, traits, null of units", partial(ncd.dissect, acts, lab.concepts, null="units")
    yield "dissect, annotations", partial(ncd.dissect, acts, COLUMNS)
    for method in ("auroc", "iou"):
        own = partial(ncd.dissect, acts, ["loud", "style"], method=method)
        yield f"dissect, annotations, {method}", own
    yield "explain", partial(ncd.explain, acts, ["loud", "style"])
    yield "probe, traits", partial(ncd.probe, acts, lab.concepts)
    yield "probe, annotations", partial(ncd.probe, acts, COLUMNS)
    for kind, found in (("traits", lab.found), ("annotations", lab.annotated)):
        compare = partial(ncd.compare, found, acts, "speaker")
        yield f"compare, {kind}", compare
        yield f"compare, {kind}, with a band", partial(compare, reference=acts)
        yield f"stability, {kind}", partial(ncd.stability, found, acts)
        yield f"shuffled_control, {kind}", partial(ncd.shuffled_control, found, acts)
        yield f"confirm, {kind}", partial(ncd.confirm, found, lab.held_out)
    yield "Dissection.embed", partial(lab.found.embed, acts)
    page = lab.folder / "report.html"
    yield "Dissection.report", partial(lab.found.report, page, overwrite=True, acts=acts)
    if lab.stored:
        yield from _on_stores(lab)


def _on_stores(lab: Lab) -> Calls:
    yield "open", partial(ncd.open, lab.folder / "acts.zarr")
    yield "open_by_grid", partial(ncd.open_by_grid, lab.folder / "grid")
    yield "verify", partial(ncd.verify, lab.folder / "acts.zarr")
    values = lab.acts["1"].values
    arrays = [({"a": values[:500][: len(labels)]}, labels) for _, labels, _ in lab.batches]
    yield "write_arrays", partial(ncd.write_arrays, arrays, **lab.into("again.zarr"))


def on_the_rest(lab: Lab) -> Calls:
    """The calls that read no recording."""
    model, batches, found, folder = lab.model, lab.batches, lab.found, lab.folder
    yield "list_layers", partial(ncd.list_layers, model, batches[0])
    tenth = batches[: len(batches) // 10 + 1]
    yield "ablate, a tenth", partial(ncd.ablate, model, tenth, found, concepts="a:0", layers="3")
    yield "untrained_control", partial(ncd.untrained_control, model, batches, found)
    yield "from_arrays", partial(ncd.from_arrays, {"a": lab.acts["1"].values}, lab.acts.codes)
    yield "score", partial(ncd.score, found.profile, lab.concepts)
    yield "detect", partial(ncd.detect, found.scores)
    yield "dice", partial(ncd.dice, found.detectors, found.detectors)
    yield "representation_vectors", partial(ncd.representation_vectors, found.profile)
    yield "track", partial(ncd.track, {1: found, 2: found})
    yield "correlate", partial(ncd.correlate, lab.compared, lab.ratings)
    results: dict[str, Any] = {"ablation": lab.ablated, "comparison": lab.compared}
    yield "answers", partial(ncd.answers, found, **results)
    yield "Dissection.summary", partial(found.summary, "concept")
    yield "Dissection.threshold_curve", found.threshold_curve
    yield "Dissection.save", partial(found.save, folder / "found.ncd", overwrite=True)
    yield "load", partial(ncd.load, folder / "found.ncd")
    yield "Probes.save", partial(lab.probes.save, folder / "probes.npz", overwrite=True)
    yield "Probes.load", partial(ncd.Probes.load, folder / "probes.npz")
    yield "Concepts.write", partial(lab.concepts.write, folder / "traits.csv", overwrite=True)
    yield "Concepts.read", partial(ncd.Concepts.read, folder / "traits.csv")
    yield "Annotations", partial(ncd.Annotations, lab.table)
    yield "Annotations.read", partial(ncd.Annotations.read, folder / "table.csv")
    yield "tables.read_table", partial(ncd.tables.read_table, folder / "table.csv")
    yield "tables.write_csv", partial(ncd.tables.write_csv, lab.table, io.StringIO())
    yield "testing.simulate", partial(ncd.testing.simulate, samples=lab.samples)
    yield from _labels(lab.samples)
    yield from _plots(lab)


def _labels(samples: int) -> Calls:
    intervals = [(k / 10, (k + 1) / 10, k % 2) for k in range(samples // 10)]
    yield (
        "labels.from_intervals",
        partial(ncd.labels.from_intervals, intervals, samples, stride=0.01),
    )
    words, tags = np.arange(20).repeat(2).tolist(), [0, 1] * 10
    by_word = partial(ncd.labels.from_word_ids, words, tags)
    yield "labels.from_word_ids", lambda: [by_word() for _ in range(samples // 40)]
    masks = np.random.default_rng(0).integers(9, size=(samples // 400, 160, 160))
    yield "labels.from_mask", partial(ncd.labels.from_mask, masks, (20, 20))


def _plots(lab: Lab) -> Calls:
    found, compared = lab.found, lab.compared
    dice = compared["dice"].isel(layer=0, family=0)
    arguments: dict[str, tuple[Any, ...]] = {
        **dict.fromkeys(["detectors", "medians", "thresholds"], (found,)),
        **dict.fromkeys(["dice", "anps"], (compared,)),
        **dict.fromkeys(["probe_depth", "probe_sizes"], (lab.probes,)),
        "neuron": (found, "3", int(found.detectors["unit"].iloc[-1])),
        "tsne": (found, "3"),
        "track": (ncd.track({1: found, 2: found}),),
        "ratings": (dice, lab.ratings),
        "ablation": (lab.ablated,),
    }

    def draw(name: str) -> None:
        figure = Figure(layout="constrained")
        getattr(ncd.plot, name)(*arguments[name], ax=figure.subplots())
        figure.savefig(io.BytesIO(), format="png")

    yield from ((f"plot.{name}", partial(draw, name)) for name in arguments)
