"""The commands and their options. Heavy imports wait until a command needs them."""

from itertools import count
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import ncd
from ncd.cli import questions
from ncd.cli.options import (
    Allow,
    By,
    Classes,
    Csv,
    Forward,
    Json,
    Labels,
    Loader,
    Model,
    Overwrite,
    Saved,
    Source,
    Store,
    app,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ncd {ncd.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    """Find the neurons of a classifier that detect your concepts."""


@app.command()
def demo(
    out: Annotated[Path | None, Option(help="The report. By default, a new ncd-demo.html.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a small network on digits, dissect it, and write a report."""
    from ncd.cli.inputs import check_outputs

    names = (Path(f"ncd-demo{f'-{index}' * (index > 1)}.html") for index in count(1))
    out = out or next(name for name in names if overwrite or not name.exists())
    check_outputs([out], overwrite)
    from ncd.cli.demo import run

    run(out, overwrite=overwrite)


@app.command()
def layers(
    model: Model, loader: Loader, forward: Forward = None, json: Json = False, csv: Csv = False
) -> None:
    """List the layers that run on a loader's first batch."""
    from ncd.cli import inputs, output

    batch = next(iter(inputs.built(loader)), None)
    if batch is None:
        raise ncd.NcdError(f"{loader} gives no batch.")
    table = ncd.list_layers(
        inputs.built(model), batch, forward=inputs.named(forward) if forward else None
    )
    output.show(table, json, csv)


@app.command()
def record(
    model: Model,
    loader: Loader,
    layers: Annotated[
        list[str], Option("--layers", "--layer", "-l", help="A name or glob. Repeat it for more.")
    ],
    store: Annotated[str, Option("--store", "--out", "-o", help="The folder or URL to write.")],
    classes: Classes = None,
    group: Annotated[list[str] | None, Option(help="A group to keep. Repeat it for more.")] = None,
    annotation: Annotated[
        list[str] | None,
        Option(help="A key of the batches, such as masks, with its names: KEY=a,b,c or KEY=FILE."),
    ] = None,
    by_grid: Annotated[
        bool, Option("--by-grid", help="Give each grid among the layers a recording of its own.")
    ] = False,
    view: Annotated[str | None, Option(help="mean, max, first, last, positions or pixels.")] = None,
    forward: Forward = None,
    check_rows: Annotated[
        bool, Option(help="Test that rows follow their items, unchanged by padding.")
    ] = True,
    resume: Annotated[bool, Option("--resume", help="Finish an interrupted run.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Run a model over a loader, and store some layers' activations."""
    from ncd.cli import inputs

    keys = dict(each.partition("=")[::2] for each in annotation or ())
    if not all(keys.values()):
        raise ncd.NcdError("--annotation is KEY=a,b,c or KEY=FILE, with a name on each line.")
    made = (ncd.record_by_grid if by_grid else ncd.record)(
        inputs.built(model),
        inputs.built(loader),
        layers,
        classes=inputs.class_list(classes),
        groups=group or (),
        annotations={key: inputs.class_list(names) or () for key, names in keys.items()},
        store=store,
        view=view,
        forward=inputs.named(forward) if forward else None,
        check_rows=check_rows,
        resume=resume,
        overwrite=overwrite,
    )
    print(*(made if isinstance(made, list) else [made]), sep="\n")


@app.command()
def info(
    path: Annotated[str, Argument(help="A store, or a saved result.")], json: Json = False
) -> None:
    """Describe a store, a saved dissection or saved probes."""
    from ncd.cli import inputs, output

    if not Path(path).is_file():
        output.show_recordings(ncd.open_by_grid(path), json)
    elif isinstance(result := inputs.saved(path), ncd.Probes):
        output.show_probes([result], None, json, False)
    else:
        output.show_dissections([result], None, json, False)


@app.command()
def verify(store: Store, json: Json = False) -> None:
    """Check every file of a store, or a saved result, against its checksum."""
    from ncd.cli import inputs, output

    files = 1 if Path(store).is_file() and inputs.saved(store) else ncd.verify(store)
    if json:
        output.print_json({"intact": True, "files": files})
    else:
        print(f"Intact. Files that match their checksums: {files:,}.")


for command in questions.COMMANDS:
    app.command()(command)


@app.command()
def compare(
    dissection: Saved,
    source: Source,
    by: By = None,
    labels: Labels = None,
    classes: Classes = None,
    reference: Annotated[
        str | None, Option(help="What was dissected; adds the healthy band.")
    ] = None,
    reference_labels: Annotated[Path | None, Option(help="--labels, for --reference.")] = None,
    stand_ins: Annotated[
        str | None, Option(help="The reference's units that the band is made of.")
    ] = None,
    draws: Annotated[int, Option(help="Healthy stand-ins in the band.")] = 100,
    seed: Annotated[int, Option(help="Seeds the stand-ins.")] = 0,
    allow: Allow = None,
    encoding: Annotated[str, Option(help="Of the label files, if not UTF-8 or UTF-16.")] = "utf-8",
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Give the Dice and ANPS of groups of other inputs against a dissection."""
    from ncd.cli import inputs, output

    output.check_choice(None, json, csv)
    found, names = ncd.load(dissection), inputs.class_list(classes)
    acts = inputs.activations(source, labels, names, encoding, found, by)
    healthy = (
        inputs.activations(reference, reference_labels, names, encoding, found, by, needs_by=False)
        if reference
        else None
    )
    result = ncd.compare(
        found,
        acts,
        by,
        reference=healthy,
        stand_ins=stand_ins,
        draws=draws,
        seed=seed,
        allow=allow or (),
    )
    output.show_comparison(result, json, csv)


@app.command()
def report(
    dissection: Saved,
    out: Annotated[Path, Option("--out", "-o", help="The HTML file to write.")] = Path(
        "report.html"
    ),
    reference: Annotated[str | None, Option(help="The dissected store; adds top samples.")] = None,
    compare: Annotated[str | None, Option(help="A store of other inputs to compare.")] = None,
    by: By = None,
    probes: Annotated[Path | None, Option(help="Probes, from `ncd probe --out`.")] = None,
    title: Annotated[str | None, Option(help="The page's title.")] = None,
    allow: Allow = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a dissection as one HTML file."""
    from ncd.cli import inputs

    inputs.check_outputs([out], overwrite, [dissection, probes])
    if by and not compare:
        raise ncd.NcdError("--by splits the store named by --compare, which is missing.")
    found = ncd.load(dissection)
    acts = ncd.open(reference) if reference else None
    comparison = None
    if compare:
        comparison = ncd.compare(found, ncd.open(compare), by, reference=acts, allow=allow or ())
    found.report(
        out,
        overwrite=overwrite,
        title=title,
        acts=acts,
        comparison=comparison,
        probes=ncd.Probes.load(probes) if probes else None,
    )
    print(f"Wrote {out}")


@app.command()
def plugins(json: Json = False, csv: Csv = False) -> None:
    """List the installed views, reducers, scores, nulls and concept tables."""
    import pandas as pd

    from ncd.cli import output

    rows = [
        (seam, *each) for seam in ncd.plugins.SEAMS for each in ncd.plugins.available(seam).items()
    ]
    output.show(pd.DataFrame(rows, columns=["seam", "name", "source"]), json, csv)
