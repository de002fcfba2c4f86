"""`answers`: a lab's four questions, answered for each concept in plain words."""

import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd
import xarray as xr

from ncd.analysis.dissection import Dissection, require_dissection
from ncd.answering import verdicts
from ncd.answering.compatibility import match_ablation, match_comparison, match_probes
from ncd.answering.losses import losses, lost
from ncd.answering.verdicts import NO, UNTESTED, YES, Answer
from ncd.core.display import Display, Table, series
from ncd.printing.words import design_sentences, own_parts, within_words
from ncd.probing.result import Probes

QUESTIONS = {
    "detected": "Which neurons detect it?",
    "encoded": "Is it encoded, and where?",
    "used": "Does the model use it?",
    "lost": "Which groups have lost it?",
}
_HEADING_WIDTH = 15
# Under a question with more than the most sentences, a terminal shows only a few, and a notebook
# only the opening words.
_MOST_SENTENCES, _FEW_SENTENCES = 12, 3


class Answers(pd.DataFrame):
    """The table of `ncd.answers`. Every row prints, and what is made from it is a plain table."""

    def __repr__(self) -> str:
        rows = list(cells(self))
        heads = [textwrap.wrap(question, _HEADING_WIDTH) for question in QUESTIONS.values()]
        grid = [*zip(("", "concept"), *heads, strict=True)]
        grid += [(name, *(lead for _, lead, _ in own)) for name, own in rows]
        lines = []
        for place, (column, question) in enumerate(QUESTIONS.items()):
            alike: dict[str, list[str]] = {}
            for name, own in rows:
                if detail := own[place][2]:
                    alike.setdefault(detail, []).append(name)
            said = [f"- {', '.join(names)}: {detail}" for detail, names in alike.items()]
            if len(said) > _MOST_SENTENCES:
                said[_FEW_SENTENCES:] = [f"- The column `{column}_answer` has the others."]
            lines += [question, *said, ""] * bool(said)
        return Display((), [Table((), grid)], [*lines, *self.attrs["notes"]]).as_text().rstrip()

    def _repr_html_(self) -> str:
        rows = self[[f"{each}_answer" for each in QUESTIONS]].to_records().tolist()
        remarks = self.attrs["notes"]
        if len(rows) > _MOST_SENTENCES:
            rows = [(name, *(lead for _, lead, _ in own)) for name, own in cells(self)]
            remarks = ["The columns `detected_answer` and so on say more.", *remarks]
        return Display((), [Table(["Concept", *QUESTIONS.values()], rows)], remarks).as_html()


class Findings(NamedTuple):
    """The `answers`, and what they rest on.

    Attributes:
        layers: The name by which each dissected or probed layer is called.
        pattern: What those names leave out, with a `*` in their place.
        losses: The result of `losses`, if there is a comparison.
    """

    answers: Answers
    layers: dict[str, str]
    pattern: str
    losses: xr.Dataset | None


def answers(
    dissection: Dissection,
    *,
    probes: Probes | None = None,
    ablation: pd.DataFrame | None = None,
    comparison: xr.Dataset | None = None,
) -> Answers:
    """Answer four questions about each concept, in plain words. Print the result.

    A finding lies above chance, and holds at 5% after correcting for all concepts, layers and
    groups of its question. "No evidence" means that the test could have found something and did
    not, which is no proof that nothing is there. Where it could not have, it "cannot tell".

    Args:
        dissection: Answers "Which neurons detect it?"
        probes: The result of `ncd.probe`. Answers "Is it encoded, and where?"
        ablation: The result of `ncd.ablate` on this dissection. It cannot tell whether the model
            uses a concept, so `used` says so, and `used_answer` says what the ablation showed.
        comparison: The result of `ncd.compare` on this dissection, with `reference`. Answers
            "Which groups have lost it?", for the concepts whose detectors beat chance.

    Returns:
        A DataFrame with a row per `concept`, which is its index. `detected`, `encoded`, `used` and
        `lost` are each `"yes"`, `"no evidence"`, `"cannot tell"` or `"not tested"`.
        `detected_answer` and so on hold the answers in sentences, and `lost_groups` lists every
        group that has lost the concept.

    Example:
        >>> made = ncd.testing.simulate(samples=600, classes=20, concepts=2)
        >>> table = ncd.answers(ncd.dissect(made.acts, made.concepts))
        >>> table.loc["concept0", ["detected", "used"]].tolist()
        ['yes', 'not tested']
    """
    return findings(dissection, probes, ablation, comparison).answers


def findings(
    found: Dissection,
    probes: Probes | None,
    ablation: pd.DataFrame | None,
    comparison: xr.Dataset | None,
) -> Findings:
    """The table of `answers`, with what the report must share with it."""
    require_dissection(found)
    names = pd.Index(found.concepts.names, name="concept")
    probed = probes.layers if isinstance(probes, Probes) else []
    layers, pattern = own_parts([*found.layers, *probed])
    # Each question ranges over its own layers, as the two lists together are in no order of depth.
    given = {"detected": dict(verdicts.detected(found, {k: layers[k] for k in found.layers}))}
    if probes is not None:
        match_probes(found, probes)
        given["encoded"] = dict(verdicts.encoded(probes, found, {k: layers[k] for k in probed}))
    quantities = verdicts.quantities_of(found)
    bare = names.difference(pd.Index(found.detectors["concept"]))
    if ablation is not None:
        match_ablation(found, ablation)
        given["used"] = dict.fromkeys(bare, Answer(UNTESTED, "It has no detectors to remove."))
        given["used"] |= verdicts.used(ablation, quantities)
    groups: dict[str, list[object]] = {}
    marks = None
    if comparison is not None:
        match_comparison(found, comparison)
        real = {name for name, answer in given["detected"].items() if answer.verdict == YES}
        marks = losses(comparison, real)
        given["lost"] = dict(lost(comparison, marks, real, bare, quantities))
        named = zip(marks["concept"].values, marks["lost"].any("sign").values.T, strict=True)
        groups = {name: marks["group"].values[own].tolist() for name, own in named}

    columns = {
        question: [given.get(question, {}).get(name, Answer(UNTESTED)) for name in names]
        for question in QUESTIONS
    }
    table = Answers(
        {question: [each.verdict for each in own] for question, own in columns.items()}
        | {f"{question}_answer": list(map(str, own)) for question, own in columns.items()}
        | {"lost_groups": [groups.get(name, []) for name in names]},
        names,
    )
    notes = [f"Layers are named by the * in {pattern}."] * bool(pattern)
    notes += _designs(found, probes)
    if (table[list(QUESTIONS)] == NO).any(axis=None):
        notes.append('"No evidence" is no proof: more data, or another test, may find something.')
    missing = {"`probes`": probes, "`ablation`": ablation, "`comparison`": comparison}
    if lacking := [name for name, result in missing.items() if result is None]:
        notes.append(f"To answer the other questions, pass {series(lacking)}.")
    table.attrs = {"notes": notes, "dissection": found.fingerprint}
    return Findings(table, layers, pattern, marks)


def _designs(found: Dissection, probes: Probes | None) -> list[str]:
    """What each question's test held fixed and counted. It is said once where they agree."""
    said = design_sentences(found.evidence["design"].to_series(), found.settings["exempt"])
    if probes is None:
        return said
    theirs = design_sentences(
        probes.concepts.set_index("concept")["design"], probes.settings["exempt"]
    )
    if said != theirs:
        said = [
            f"{name}: {each}"
            for name, own in (("Detectors", said), ("Probes", theirs))
            for each in own
        ]
    ours, other = (within_words(each.settings) or " without `within`" for each in (found, probes))
    unlike = f"The detectors were found{ours}, and the probes were fitted{other}."
    return said + [f"{unlike} They answer different questions."] * (ours != other)


def cells(table: pd.DataFrame) -> Iterator[tuple[str, list[tuple[str, str, str]]]]:
    """Each concept, with the verdict, the opening words and the rest of each of its answers."""
    for name, row in zip(table.index, table.to_dict("records"), strict=True):
        parts = ((row[each], row[f"{each}_answer"].partition(".")) for each in QUESTIONS)
        yield str(name), [(verdict, lead, rest.strip()) for verdict, (lead, _, rest) in parts]
