"""`write_report`: gathers the parts and fills the template."""

import base64
import hashlib
import os
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
import pandas as pd
import xarray as xr

from ncd.analysis.dissection import Dissection, require_dissection
from ncd.answering.answers import QUESTIONS, cells, findings
from ncd.answering.verdicts import YES
from ncd.core.errors import NcdError
from ncd.core.files import check_target, write_file
from ncd.plot.selection import Order, is_annotated, is_signed, ordered
from ncd.plot.values import ConceptValues
from ncd.probing.result import Probes
from ncd.report import annotated, methods, sections
from ncd.report.content import Show
from ncd.report.explorer import explorer
from ncd.report.extras import Extras
from ncd.report.figures import figures
from ncd.report.probes import table as probe_table
from ncd.report.verdict import verdict
from ncd.store.activations import Activations

_SCRIPTS = ("plots.js", "detail.js", "page.js")


def write_report(
    dissection: Dissection,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    title: str | None = None,
    acts: Activations | None = None,
    show: Show | None = None,
    annotations: Any = None,
    probes: Probes | None = None,
    comparison: xr.Dataset | None = None,
    order: Order = None,
    ablation: pd.DataFrame | None = None,
    stability: pd.DataFrame | None = None,
    confirmation: pd.DataFrame | None = None,
    controls: pd.DataFrame | Sequence[pd.DataFrame] = (),
    correlations: pd.DataFrame | None = None,
) -> None:
    """Write one HTML file that works offline, and opens with the table of `ncd.answers`.

    What is left out for size is named in the page.

    Args:
        dissection: What to report.
        path: The file to write.
        overwrite: Whether to replace an existing file.
        title: The page's heading.
        acts: Activations of the same model, from which each detector's top samples are listed.
        show: `show(item, position)` gives a top sample as text, as a list of its item's
            tokens, as an image (array, tensor or PIL), as an `Audio`, or None. Both arguments are
            those of `acts.samples`. What it gives goes into the file, for everyone who receives it.
        annotations: Those of `acts`, as for `ncd.compare`.
        probes: The result of `ncd.probe`, on the same model.
        comparison: The result of `ncd.compare`.
        order: Its groups in the order to show, or a rating per group to sort them by.
        ablation: The result of `ncd.ablate`.
        stability: The result of `ncd.stability`.
        confirmation: The result of `ncd.confirm`.
        controls: Results of `ncd.shuffled_control` and `ncd.untrained_control`.
        correlations: The result of `ncd.correlate`.

    Example:
        >>> made = ncd.testing.simulate(samples=240, units=16)
        >>> found = ncd.dissect(made.acts, made.concepts, permutations=99)
        >>> ncd.report.write_report(found, "report.html", title="A simulated model")
    """
    require_dissection(dissection)
    check_target(path, overwrite=overwrite)
    if show is not None and (acts is None or not callable(show)):
        raise NcdError("`show` is a function of (item, position), and needs `acts` beside it.")
    if order is not None and comparison is None:
        raise NcdError("`order` sorts the groups of a `comparison`. Pass that too.")
    if annotations is not None and acts is None:
        raise NcdError("`annotations` are those of `acts`. Pass that too.")
    on = None if acts is None else ConceptValues(dissection, acts, annotations)
    listed = [controls] if isinstance(controls, pd.DataFrame) else list(controls or ())
    extras = Extras(comparison, ablation, stability, confirmation, listed, correlations, probes)
    extras.require_of(dissection)
    answered, layers, pattern, marks = findings(dissection, probes, ablation, comparison)
    groups = None
    if comparison is not None and marks is not None:
        groups = sections.groups(ordered(comparison, order)[0], marks)

    data, cuts = explorer(dissection, extras, on, show)
    judged = verdict(dissection, extras, layers)
    style, script = _asset("page.css"), "".join(map(_asset, _SCRIPTS))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = environment.from_string(_asset("page.html")).render(
        title=title or "Concept detectors",
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
        answers=_opening(answered),
        questions=QUESTIONS,
        concept_count=len(answered),
        pattern=pattern,
        unchecked=dissection.provenance.check_rows is False,
        verdict=judged,
        annotated=is_annotated(dissection),
        signed=is_signed(dissection),
        score=annotated.score(dissection) if is_annotated(dissection) else None,
        used=dissection.settings,
        data=data | {"labels": [layers[name] for name in dissection.layers]},
        cuts=cuts,
        figures=figures(dissection, extras, order),
        tests=sections.tests(judged.tests, layers),
        concept_tests=sections.concept_tests(dissection, layers),
        controls=[sections.control(table, layers) for table in listed],
        probes=None if probes is None else probe_table(probes, layers),
        groups=groups,
        ablation=None if ablation is None else sections.ablation(ablation),
        correlations=None if correlations is None else sections.correlations(correlations, layers),
        concepts=sections.concepts(dissection),
        notes=[*dissection.notes, *extras.notes()],
        settings=methods.settings(dissection),
        methods=methods.paragraph(dissection, extras),
        citations=methods.citations(dissection, extras),
    )
    write_file(path, page.encode(errors="replace"), overwrite=overwrite)


def _opening(answered: pd.DataFrame) -> list[tuple[str, list[tuple[str, str, str]]]]:
    """The rows of the table of answers. Those with the most findings come first."""
    findings = (answered[list(QUESTIONS)] == YES).sum(axis=1)
    names = findings.sort_values(ascending=False, kind="stable").index[: sections.MOST_ROWS]
    return list(cells(answered.loc[names]))


def _asset(name: str) -> str:
    return resources.files("ncd.report").joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    """How a Content-Security-Policy names the one inline script or style that it allows."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
