"""The program, and the arguments and options that several of its commands share."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Model = Annotated[
    str, Argument(help="module:function (or file.py:function) that returns the model.")
]
Loader = Annotated[str, Argument(help="module:function that returns the batches.")]
Forward = Annotated[str | None, Option(help="module:function to call as forward(model, inputs).")]
Store = Annotated[str, Argument(help="A store's folder or URL.")]
Source = Annotated[str, Argument(help="A store, or a .npy or .npz file of samples × units.")]
Saved = Annotated[Path, Argument(help="A dissection, from `ncd dissect --out`.")]
Labels = Annotated[
    Path | None,
    Option(help="For .npy or .npz: a label per line, or a table with a column 'label'."),
]
Classes = Annotated[
    str | None,
    Option(help="The names that integer labels index: a,b,c or a file with one per line."),
]
By = Annotated[str | None, Option(help="The group to split by, such as speaker.")]
Allow = Annotated[
    list[str] | None, Option(help="weights or views: accept others than the dissection's.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already there.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Csv = Annotated[bool, Option("--csv", help="Print CSV.")]
Concepts = Annotated[
    str,
    Argument(
        help="A table of classes or a plugin; with --on, a table of annotations; columns of the "
        "samples, as a,b; or the word 'annotations', for those that were recorded."
    ),
]
Unit = Annotated[str | None, Option(help="The independent unit, such as speaker.")]
Within = Annotated[list[str] | None, Option(help="Hold this column fixed in the scores too.")]
Exempt = Annotated[list[str] | None, Option(help="A group that the test is to ignore.")]
On = Annotated[list[str] | None, Option(help="The annotations' key, such as item or speaker.")]
Column = Annotated[list[str] | None, Option(help="Use only this annotation. Repeat it for more.")]
Categorical = Annotated[list[str] | None, Option(help="An annotation whose numbers are codes.")]
MultiLabel = Annotated[list[str] | None, Option(help="An annotation with several labels per cell.")]
Missing = Annotated[list[str] | None, Option(help="What the annotations write for unknown.")]
Sheet = Annotated[str | None, Option(help="The concepts' sheet in a workbook.")]
Absent = Annotated[
    str | None, Option(help="What marks absence in an ambiguous table: 0, -, no, or 0,-.")
]
Encoding = Annotated[str, Option(help="Of the tables, if not UTF-8 or UTF-16.")]
Seed = Annotated[int, Option(help="Seeds what is random.")]
Layer = Annotated[
    list[str] | None, Option("--layer", "-l", help="Only this layer or glob. Repeat it for more.")
]
