"""False `yes` and power over random designs: `python -m benchmarks.calibration.random_designs`.

`designs.rebuild(seed)` gives the data of a row.
"""

import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer

import ncd
from benchmarks.calibration.designs import Design, Oracle, Study, draw, oracle_of, share_of

_SETTINGS = [*Design._fields[1:], "groups", "true_shares", "true_rate", "oracle", "freedom"]
_LOGARITHMIC = {"samples", "neurons", "levels", "rate", "true_rate", "strays", "rows", "memory"}
_LOGARITHMIC |= {"class_effect", "group_effects", "covariate_effect", "freedom"}
_MOST_FALSE, _FEW = 10, 20


def run(seed: int, probes: bool = True, repeats: int = 1) -> list[dict[str, Any]]:
    """A design's settings, and the verdicts without an effect ("null") and with one ("power").

    There is a row for each of so many `repeats`, with new neurons. Only the first has an effect.
    """
    warnings.simplefilter("ignore", ncd.NcdWarning)
    study = Study(design := draw(seed))
    row = design._asdict() | {"groups": len(study.groups)}
    row["true_shares"] = tuple(share_of(study, group) for group in study.groups)
    row["true_rate"] = None if design.real else min(study.concept.mean(), (~study.concept).mean())
    if oracle := oracle_of(study):
        row |= {"oracle": oracle.name, "freedom": oracle.freedom}
    rows = [row | _answered(study, oracle, 0, each, probes) for each in range(repeats)]
    if oracle:
        effect = oracle.effect * design.multiple
        rows[0] |= {"effect": effect} | _answered(study, oracle, effect, 0, probes)
    return rows


def _answered(
    study: Study, oracle: Oracle | None, effect: float, repeat: int, probes: bool
) -> dict[str, Any]:
    kind, question = "power" if effect else "null", "detected"
    row = {f"{kind} {each}": "refused" for each in ["detected", "encoded"][: 1 + probes]}
    if oracle:
        row[f"{kind} oracle"] = "yes" if oracle.finds(study.values(effect, repeat)).any() else "no"
    try:
        acts, concepts = study.inputs(effect, repeat)
        found = ncd.dissect(acts, concepts)
        row |= _verdict(kind, question, ncd.answers(found), found.summary("concept"))
        if probes:
            question = "encoded"
            probed = ncd.probe(acts, concepts, sizes=[1, 4])
            row |= _verdict(kind, question, ncd.answers(found, probes=probed), probed.summary())
    except ncd.NcdError as error:
        row[f"{kind} {question} answer"] = str(error)
    except Exception as error:
        row[f"{kind} {question}"] = "crashed"
        print(f"Seed {study.design.seed}, {kind} run, {question}: {error!r}", flush=True)
    return row


def _verdict(kind: str, question: str, answers: Any, summary: pd.DataFrame) -> dict[str, Any]:
    return {
        f"{kind} {question}": answers.loc["concept", question],
        f"{kind} {question} p_adjusted": summary.query("concept == 'concept'")["p_adjusted"].min(),
        f"{kind} {question} answer": answers.loc["concept", f"{question}_answer"],
    }


def cells(table: pd.DataFrame, question: str) -> pd.DataFrame:
    """Percentages by tenth of each setting's range. A design counts in those of all its groups."""
    verdicts = table.reindex(columns=[f"null {question}", f"power {question}"])
    yes = (100.0 * (verdicts == "yes")).where(verdicts.notna()).set_axis(["false", "power"], axis=1)
    parts = {}
    for name in _SETTINGS:
        values = table[name].explode().dropna().infer_objects()
        if values.dtype.kind in "fi" and values.nunique() > 10:
            space = np.geomspace if name in _LOGARITHMIC else np.linspace
            edges = space(values.min(), values.max(), 11)
            names = [f"{low:.4g} to {high:.4g}" for low, high in pairwise(edges)]
            values = pd.cut(values, [-np.inf, *edges[1:-1], np.inf], labels=names)
        own = yes.join(values.rename("value"), how="inner").reset_index().drop_duplicates()
        parts[name] = own.groupby("value", observed=True).agg(
            false=("false", "mean"),
            runs=("false", "count"),
            power=("power", "mean"),
            power_runs=("power", "count"),
        )
    return pd.concat({name: part.rename(index=str) for name, part in parts.items()})


def report(table: pd.DataFrame, questions: list[str]) -> None:
    """Print each question's cells, and then the totals."""
    totals, powered = {}, table[table["effect"].notna()]
    for question in questions:
        own = cells(table, question)
        own[""] = np.where(own["false"] > _MOST_FALSE, "<<", "")
        print(f"{question}, in percent\n{own.to_string(float_format='%.1f', na_rep='-')}")
        for least in (1, _FEW):
            if len(large := own[own["runs"] >= least]):
                (name, value), false, count, *_ = next(large.nlargest(1, "false").itertuples())
                said = f"{name} {value}, {false:.1f}% of {count}"
                print(f"Worst cell of {least} or more runs: {said}")
        print()
    for question in [*questions, "oracle"]:
        runs = {
            "no effect": table[f"null {question}"].dropna(),
            "the oracle has 90%": powered.query("multiple == 1")[f"power {question}"],
            "it has 90% or more": powered[f"power {question}"],
        }
        for name, verdicts in runs.items():
            counts = verdicts.value_counts()
            shares = {f"% {v}": 100 * (verdicts == v).mean() for v in ("yes", "cannot tell")}
            failures = {v: counts.get(v, 0) for v in ("refused", "crashed")}
            totals[question, name] = {"runs": len(verdicts), **shares, **failures}
    print(pd.DataFrame(totals.values(), pd.Index(totals)).to_string(float_format="%.1f"))
    designs = table["seed"].nunique()
    print(f"No test can have power in {designs - len(powered)} of {designs} designs.")


def main(
    designs: int = typer.Option(2000, min=20),
    first_seed: int = typer.Option(2000, help="The tests were developed on other seeds."),
    repeats: int = typer.Option(3, min=1, help="Runs without an effect, for each design."),
    processes: int = typer.Option(2, min=1),
    probes: bool = True,
    csv: Path | None = typer.Option(None, help="Write a row per design and repeat."),
) -> None:
    """A refusal counts as no `yes`."""
    with ProcessPoolExecutor(processes) as pool:
        seeds = range(first_seed, first_seed + designs)
        rows = pool.map(partial(run, probes=probes, repeats=repeats), seeds, chunksize=5)
        table = pd.DataFrame(chain.from_iterable(rows))
    if csv:
        table.to_csv(csv, index=False)
    report(table, ["detected", "encoded"][: 1 + probes])


if __name__ == "__main__":
    typer.run(main)
