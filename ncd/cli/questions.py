"""The commands that ask about concepts in a recording."""

from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

import ncd
from ncd.cli.options import (
    Absent,
    Categorical,
    Classes,
    Column,
    Concepts,
    Csv,
    Encoding,
    Exempt,
    Json,
    Labels,
    Layer,
    Missing,
    MultiLabel,
    On,
    Overwrite,
    Seed,
    Sheet,
    Source,
    Unit,
    Within,
)

if TYPE_CHECKING:
    from ncd.cli.sources import Question


def dissect(
    context: Context,
    source: Source,
    concepts: Concepts,
    by: Unit = None,
    within: Within = None,
    exempt: Exempt = None,
    layer: Layer = None,
    threshold: Annotated[
        float | None, Option(help="What abs(score) must exceed. By default 0.25, or 0.04 for iou.")
    ] = None,
    fdr: Annotated[
        float | None,
        Option(help="The false-discovery rate: instead of the threshold, or for annotations too."),
    ] = None,
    method: Annotated[
        str | None,
        Option(help="median_contrast, pearson, auroc, iou or a plugin. By default, by the data."),
    ] = None,
    top: Annotated[
        float | None, Option(help="For iou, a unit's top share. By default 0.005.")
    ] = None,
    scale: Annotated[
        str | None,
        Option(help="max, quantile or a plugin. By default, max without extreme samples."),
    ] = None,
    null: Annotated[
        str | None, Option(help="classes, units or a plugin. By default, classes if they suffice.")
    ] = None,
    min_count: Annotated[int, Option(help="Leave out classes with fewer samples.")] = 5,
    permutations: Annotated[
        int | None, Option(help="Random concepts. By default, up to 999.")
    ] = None,
    seed: Seed = 0,
    labels: Labels = None,
    classes: Classes = None,
    on: On = None,
    column: Column = None,
    categorical: Categorical = None,
    multi_label: MultiLabel = None,
    missing: Missing = None,
    sheet: Sheet = None,
    absent: Absent = None,
    encoding: Encoding = "utf-8",
    out: Annotated[Path | None, Option("--out", "-o", help="Save the dissection here.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report here.")] = None,
    table: Annotated[
        str | None, Option(help="Print one table: family, concept or detectors.")
    ] = None,
    overwrite: Overwrite = False,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Find the neurons that detect each concept, beside chance."""
    from ncd.cli import inputs, output, sources

    read = [source, concepts, labels, classes]
    output.check_choice(table, json, csv)
    if top is not None and method != "iou":
        raise ncd.NcdError("--top goes with --method iou.")
    asked = _asked(context)
    saved, pages = (sources.per_grid(path, [each.acts for each in asked]) for path in (out, report))
    inputs.check_outputs([*saved, *pages], overwrite, read)
    options: dict[str, Any] = {"by": by, "within": within, "exempt": exempt}
    options |= {"threshold": threshold, "fdr": fdr}
    options |= {"method": method if top is None else ncd.Iou(top), "scale": scale, "null": null}
    options |= {"min_count": min_count, "permutations": permutations, "seed": seed}
    results = []
    for (acts, own, layers), file, page in zip(asked, saved, pages, strict=True):
        results.append(found := ncd.dissect(acts, own, layers=layers, **options))
        if file:
            found.save(file, overwrite=overwrite)
        if page:
            found.report(page, overwrite=overwrite, acts=acts)
    output.show_dissections(results, table, json, csv)


def explain(
    context: Context,
    source: Source,
    concepts: Concepts,
    length: Annotated[int, Option(help="The most terms in a formula.")] = 3,
    top: Annotated[float, Option(help="The share of samples on which a unit is active.")] = 0.005,
    by: Unit = None,
    exempt: Exempt = None,
    layer: Layer = None,
    unit: Annotated[list[int] | None, Option(help="Only this unit. Repeat it for more.")] = None,
    permutations: Annotated[int, Option(help="The most random draws for a p-value.")] = 999,
    seed: Seed = 0,
    labels: Labels = None,
    classes: Classes = None,
    on: On = None,
    column: Column = None,
    categorical: Categorical = None,
    multi_label: MultiLabel = None,
    missing: Missing = None,
    sheet: Sheet = None,
    absent: Absent = None,
    encoding: Encoding = "utf-8",
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Describe where each neuron is active by a formula of concepts."""
    from ncd.cli import output

    output.check_choice(None, json, csv)
    options: dict[str, Any] = {"length": length, "top": top, "units": unit}
    options |= {"by": by, "exempt": exempt}
    tables = [
        ncd.explain(acts, own, layers=layers, permutations=permutations, seed=seed, **options)
        for acts, own, layers in _asked(context)
    ]
    output.show_with_notes(tables, [each.attrs["notes"] for each in tables], json, csv)


def probe(
    context: Context,
    source: Source,
    concepts: Concepts,
    by: Unit = None,
    within: Within = None,
    exempt: Exempt = None,
    layer: Layer = None,
    size: Annotated[
        list[int] | None, Option(help="A number of neurons. By default 1, 2, 4, and so on.")
    ] = None,
    folds: Annotated[int, Option(help="The number of folds.")] = 5,
    seed: Seed = 0,
    labels: Labels = None,
    classes: Classes = None,
    on: On = None,
    column: Column = None,
    categorical: Categorical = None,
    multi_label: MultiLabel = None,
    missing: Missing = None,
    sheet: Sheet = None,
    absent: Absent = None,
    encoding: Encoding = "utf-8",
    out: Annotated[Path | None, Option("--out", "-o", help="Save the probes here.")] = None,
    depth_plot: Annotated[Path | None, Option(help="Plot the score against depth here.")] = None,
    sizes_plot: Annotated[Path | None, Option(help="Plot it against the neurons here.")] = None,
    table: Annotated[str | None, Option(help="Print one table: size, layer or concept.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Tell whether each concept is encoded, in which layers, and over how many neurons."""
    from ncd.cli import inputs, output, sources

    output.check_choice(table, json, csv, ("size", "layer", "concept"))
    output.check_pictures(depth_plot, sizes_plot)
    asked = _asked(context)
    files = [
        sources.per_grid(path, [each.acts for each in asked])
        for path in (out, depth_plot, sizes_plot)
    ]
    inputs.check_outputs(chain(*files), overwrite, [source, concepts, labels, classes])
    options: dict[str, Any] = {
        "by": by,
        "within": within,
        "exempt": exempt,
        "sizes": size,
        "folds": folds,
        "seed": seed,
    }
    results = []
    for (acts, own, layers), saved, *pictures in zip(asked, *files, strict=True):
        results.append(probes := ncd.probe(acts, own, layers=layers, **options))
        if saved:
            probes.save(saved, overwrite=overwrite)
        for name, picture in zip(("probe_depth", "probe_sizes"), pictures, strict=True):
            if picture:
                output.write_plot(name, probes, picture, overwrite)
    output.show_probes(results, table, json, csv)


def _asked(context: Context) -> list["Question"]:
    from ncd.cli.sources import Sources

    given: dict[str, Any] = {
        each.name: context.params[each.name] or None for each in fields(Sources)
    }
    given["labels"] = given["labels"] and Path(given["labels"])
    return Sources(**given).read()


COMMANDS = (dissect, explain, probe)
