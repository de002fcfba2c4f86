"""`explain`: a formula of concepts for each neuron."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Self

import numpy as np
import pandas as pd

from ncd._version import __version__
from ncd.analysis.grouping import Asked, Names
from ncd.analysis.inputs import annotated, grouped, read_concepts
from ncd.analysis.layers import Layers, matching_layers
from ncd.core.checks import MAX_DRAWS, as_list, share, whole_number
from ncd.core.errors import LimitError, NcdError, listing, unknown
from ncd.formulas.held_out import HeldOut
from ncd.formulas.literals import Literals
from ncd.formulas.search import Found, Search, clear_gain
from ncd.formulas.text import Literal, formula_text, unreadable
from ncd.printing.containers import Frame, summarised
from ncd.printing.summaries import of_formulas
from ncd.printing.words import design_sentences
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.engine import BlockPass
from ncd.store.activations import Activations, require_activations
from ncd.store.joining import as_annotations, joined

MAX_LENGTH = 10
_BYTES_PER_ROW, _BYTES_PER_NAME = 600, 150


class _Values(tuple[object, ...]):
    """A tuple that prints briefly and is not copied.

    pandas copies `attrs` deeply, at every step on a frame.
    """

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return super().__repr__() if len(self) <= 20 else f"({listing(self)})"


def explain(
    acts: Activations,
    concepts: object,
    *,
    length: int = 3,
    top: float = 0.005,
    by: str | None = None,
    exempt: Names = None,
    layers: Layers = None,
    units: object = None,
    shorten: bool = True,
    permutations: int = 999,
    seed: int = 0,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Describe where each neuron is active by a formula, such as `(skirt | dress) & ~skin`.

    A formula is chosen on a random half of the independent units, and scored on the other half.

    Args:
        acts: The activations.
        concepts: Whatever `dissect` takes: annotations, columns of `acts.samples`, or traits of
            classes.
        length: The most terms in a formula, up to 10.
        top: A neuron is active on this share of the samples, where it is highest.
        by: An independent unit, such as `"speaker"`, which is never split between the halves. By
            default it is the coarsest that `dissect` would move for any of the concepts, which for
            traits is the class. The test holds the other recorded groups fixed.
        exempt: Groups to ignore, as in `dissect`.
        layers: The layers to explain, as names or globs. By default, all.
        units: The neurons to explain: their numbers in each layer, or a frame with the columns
            `layer` and `unit`, such as a result's `detectors`. By default, all.
        shorten: Whether a longer formula must be clearly better. If not, any gain will do.
        permutations: The most random draws for a p-value. 0 turns the test off.
        seed: Seeds the halves and the draws.
        executor: Runs the blocks of units. By default, a thread per core.

    Returns:
        A row per neuron, with its `layer` and `unit`. `formula` is text that `DataFrame.eval`
        reads, and `iou` and `p_value` are from the held-out half. The p-value is not corrected for
        the number of neurons. `concept` and `concept_iou` are those of the best formula of one
        term, and `chosen_iou` is the formula's IoU on the half that chose it. A neuron that is
        never active in one of the halves has NaN in all these. `attrs` has the settings, the
        `notes`, and as `held_out` the values of `by` that are in the held-out half.

    Example:
        >>> import numpy as np
        >>> a, b, c = np.random.default_rng(0).random((3, 4000)) < 0.2
        >>> acts = ncd.from_arrays({"layer": 1.0 * ((a | b) & ~c)[:, None]})
        >>> concepts = ncd.Annotations({"a": a, "b": b, "c": c})
        >>> ncd.explain(acts, concepts)["iou"].tolist()
        [1.0]
    """
    require_activations(acts)
    length, top = whole_number("length", length, 1), share("top", top)
    if length > MAX_LENGTH:
        raise LimitError(f"`length` is {length}, and the limit is {MAX_LENGTH}. Lower it.")
    if not isinstance(shorten, bool | np.bool_):
        raise NcdError(f"`shorten` must be True or False, not {shorten!r}.")
    draws = whole_number("permutations", permutations, 0, MAX_DRAWS)
    seed = whole_number("seed", seed, 0)
    wanted = _wanted(acts, layers, units)
    asked, annotations = (
        Asked.of(by, None, exempt),
        as_annotations(read_concepts(concepts, acts), acts),
    )
    acts = grouped(acts, annotations, values := joined(annotations, acts), asked)
    targets, random = annotated(acts, annotations, values, None), np.random.default_rng(seed)
    split = HeldOut(acts, targets, asked, random)
    halves, by, held_out = split.halves, split.by, _Values(split.values)
    literals = Literals.of(targets, halves, top)
    del targets, values
    if not literals.names:
        raise NcdError(
            f"None of {listing(annotations.names)} varies in the half of the samples that chooses "
            f"the formulas, which is split by {by!r}. Record more samples, or use other concepts."
        )

    every = np.concatenate([wanted.get(k, [False] * acts.source(k).units) for k in acts.layers])
    gain = clear_gain(len(literals.names)) if shorten else 0.0
    sets = literals.choosing, literals.scoring, literals.by_word
    test = split.test(literals.names, draws, int(random.integers(2**62)))
    search = Search(*sets, halves, every, top, length, gain, test)
    neurons = [(layer, unit) for layer, own in wanted.items() for unit in np.flatnonzero(own)]
    held = (
        _BYTES_PER_ROW * len(neurons) + _BYTES_PER_NAME * len(literals.names) + 40 * len(held_out)
    )
    walk = BlockPass(acts, Arrangement.in_order(acts), [search], held, list(wanted))
    results = walk.run(executor, wanted=every)
    found = [each for result in results for each in result.statistics.values()]
    rows = [(*neuron, *own) for neuron, own in zip(neurons, found, strict=True)]
    table = Frame(rows, columns=["layer", "unit", *Found._fields])
    for column in ("formula", "concept"):
        table[column] = [_text(terms, literals.names) for terms in table[column]]
    table.attrs = {"length": length, "top": top, "by": by, "shorten": bool(shorten)}
    table.attrs |= {"permutations": draws, "seed": seed, "ncd": __version__, "held_out": held_out}
    table.attrs |= {"exempt": list(asked.exempt), "design": split.design}
    table.attrs["notes"] = _notes(table, annotations.names, literals.constant, search)
    table.attrs["notes"] += design_sentences(pd.Series([split.design]), asked.exempt) * bool(draws)
    return summarised(table, of_formulas)


def _wanted(acts: Activations, layers: Layers, units: object) -> dict[str, np.ndarray]:
    """For each layer with neurons to explain, which those are."""
    if isinstance(units, pd.DataFrame):
        if not {"layer", "unit"} <= set(units.columns):
            raise NcdError("A frame of `units` needs the columns `layer` and `unit`.")
        for name in units["layer"].unique():
            if name not in acts.layers:
                raise unknown("layer", name, acts.layers)
    wanted = {}
    for layer in matching_layers(acts.layers, layers):
        own = np.full(acts.source(layer).units, units is None)
        named = units["unit"][units["layer"] == layer] if isinstance(units, pd.DataFrame) else units
        for unit in as_list(named):
            own[whole_number(f"units of {layer}", unit, 0, len(own) - 1)] = True
        if own.any():
            wanted[layer] = own
    if not wanted:
        raise NcdError("`layers` and `units` leave no neuron to explain. Leave them out for all.")
    return wanted


def _text(terms: tuple[int, ...], names: list[Literal]) -> str | None:
    if not terms:
        return None
    return formula_text([names[term // 2] for term in terms], ["&|"[t % 2] for t in terms[1:]])


def _notes(
    table: pd.DataFrame, concepts: Sequence[str], constant: list[str], search: Search
) -> list[str]:
    notes, choosing = [], np.count_nonzero(~search.halves.is_held_out)
    if lacking := table["formula"].isna().sum():
        notes.append(
            f"{lacking:,} of {len(table):,} neurons have no formula. One half of the data chooses "
            "a formula and the other scores it, and in one half they are never active where a "
            "concept is known. A larger `top` may help."
        )
    if constant:
        notes.append(
            "These concepts do not vary in the half of the data that chooses the formulas, and so "
            f"are in none: {listing(constant)}."
        )
    # A gain in n clusters is at most the root of n standard errors.
    if search.length > 1 and choosing <= search.least_gain**2:
        notes.append(
            f"The formulas were chosen on {choosing} of the values of {table.attrs['by']!r}. That "
            "is too few to show that a longer formula is better, so all have one term."
        )
    if names := unreadable(sorted(concepts)):
        notes.append(f"`DataFrame.eval` misreads the names {listing(names)}. Rename them.")
    return notes
