"""Checks that a plugin keeps its seam's contract. Each raises AssertionError, saying how not."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ncd.analysis.scorer import stored
from ncd.concepts import Concepts
from ncd.core import plugins
from ncd.core.errors import NcdError
from ncd.reduce.block import CLASS_DIMS, Block
from ncd.reduce.profile import dims_of, profile
from ncd.reduce.reduction import Job
from ncd.stats.class_nulls import checked_draws, resolve_null
from ncd.stats.design import Design
from ncd.stats.scores import Sums, resolve_sample_score, resolve_score, scores_classes
from ncd.stats.scoring import Narrowed, Scoring, SubsetStatistics
from ncd.stats.targets import Traits
from ncd.testing.simulation import simulate


def check_view(view: Any) -> None:
    """A view keeps items apart, ignores padding, and leaves its input unchanged.

    Example:
        >>> ncd.testing.check_view("mean")
    """
    import torch

    call = plugins.resolve("views", view)
    values = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1]]).bool()
    given = values.clone()
    result = call(given, mask)
    _require(torch.equal(given, values), "The view changed its input.")
    _require(
        isinstance(result, torch.Tensor) and result.shape[:-1] in ((3,), (3, 5)),
        "The view must return items × units, or items × positions × units.",
    )
    for item, real in enumerate(mask):
        alone = call(values[item : item + 1, real], None)[0]
        together = result[item] if result.ndim == 2 else result[item, real]
        _same(alone, together, "An item's rows depend on its padding, or on the other items.")


def check_reducer(reducer: Any) -> None:
    """A reducer treats units apart, ignores the order of rows, takes empty classes, and pickles.

    Example:
        >>> ncd.testing.check_reducer("median")
    """
    call = plugins.resolve("reducers", reducer)
    random = np.random.default_rng(0)
    values, labels = random.normal(size=(300, 6)).astype(np.float32), random.integers(4, size=300)
    values[:, 0], values[:, 1] = 0, np.maximum(values[:, 1], 0)
    try:
        shapes = Job.of([call]).outputs(5)
        whole = call(Block.of(values, labels, 5))
        copy = pickle.loads(pickle.dumps(call))
    except (NcdError, ValueError, pickle.PicklingError, AttributeError) as error:
        raise AssertionError(
            f"The reducer cannot run on a block, or cannot be pickled: {error}"
        ) from error
    _require(bool(whole), "The reducer gives no statistic.")
    order = random.permutation(len(labels))
    shuffled = copy(Block.of(values[order], labels[order], 5))
    narrow = call(Block.of(values[:, 2:4], labels, 5))
    for name, (dims, array) in whole.items():
        _require(
            array.shape == (6, *shapes[name][1].shape[1:]),
            f"{name!r} has the wrong shape for {dims}.",
        )
        _same(array, shuffled[name][1], f"{name!r} depends on the order of the rows.")
        _same(array[2:4], narrow[name][1], f"{name!r} depends on the other units of the block.")
        if getattr(call, "classwise", False):
            _require(
                tuple(dims[1:2]) == ("label",) and not set(dims[2:]) & set(CLASS_DIMS),
                f"{name!r} is not per class.",
            )
            some = call(Block.of(values, labels, 5).of_classes(1, 3))
            _same(
                array[:, 1:3],
                some[name][1],
                f"{name!r} depends on other classes, so is not classwise.",
            )


def check_score(method: Any) -> None:
    """A score treats neurons and concepts apart, is signed, and ranks planted detectors first.

    A score of annotations rises with the products, and has their sign if it is `signed`.

    Example:
        >>> ncd.testing.check_score("pearson")
    """
    if hasattr(plugins.resolve("scores", method), "of_sums"):
        _check_sample_score(method)
    if scores_classes(method):
        _check_class_score(method)


def _check_sample_score(method: Any) -> None:
    try:
        score = resolve_sample_score(method)
    except NcdError as error:
        raise AssertionError(str(error)) from error
    _require(
        score.reads in ("values", "ranks", "top"), "`reads` must be 'values', 'ranks' or 'top'."
    )
    # A unit and a concept that are each 1 on half of 100 samples, and share from none to all.
    products = np.linspace(-25, 25, 11)[:, None, None]
    sums = Sums(products, *np.reshape([25, 50, 25, 50, 25, 50, 100.0], (-1, 1, 1, 1)))
    scores = score.of_sums(sums)
    _require(np.shape(scores) == products.shape, "The scores must be shaped like the products.")
    _require(bool((np.diff(scores, axis=0) >= 0).all()), "Scores must rise with the products.")
    _require(scores[-1] > score.threshold, "A perfect detector must pass the threshold.")
    if score.signed:
        _same(scores, -scores[::-1], "Opposite products must give opposite scores.")
    else:
        _require(bool((scores >= 0).all()), "A score that is not signed cannot be negative.")


def _check_class_score(method: Any) -> None:
    call = resolve_score(method)
    simulated = simulate(units=16, planted=6)
    statistics = profile(simulated.acts, reducers=call.reducers)
    traits = Traits.of(simulated.concepts, simulated.acts.classes)
    scoring = Scoring(call, traits, dims_of(statistics))
    present, absent = traits.table, 1 - traits.table

    def run(how: Any, neurons: slice, order: np.ndarray, *sides: np.ndarray) -> np.ndarray:
        narrowed = Narrowed(stored(statistics).of_neurons(neurons), scoring.dims, order, 0)
        try:
            return scoring.call(how, narrowed, *(side[order] for side in sides))
        except NcdError as error:
            raise AssertionError(str(error)) from error

    every, order = slice(None), np.arange(len(present))
    scores = run(call, every, order, present, absent)
    _require(bool(np.isfinite(scores).all()), "Some scores are not finite.")
    for other, fault in (
        (-run(call, every, order, absent, present), "Swapping the sides must flip the sign."),
        (
            run(call, every, np.roll(order, 1), present, absent),
            "The order of classes matters to the score, and must not.",
        ),
    ):
        _same(scores, other, fault)
    _check_shortcuts(scoring, stored(statistics))
    _same(
        scores[:, 3:9],
        run(call, slice(3, 9), order, present, absent),
        "Neurons affect each other's scores.",
    )
    _same(
        scores[:1],
        run(call, every, order, present[:, :1], absent[:, :1]),
        "Concepts affect each other's scores.",
    )
    planted = simulated.planted
    own = scores[
        [traits.families.concepts.index(name) for name in planted["concept"]], planted["unit"]
    ]
    noise = np.abs(np.delete(scores, planted["unit"], axis=1)).max()
    _require(
        bool((own * planted["sign"] > noise).all()), "Planted detectors do not outscore noise."
    )


def _check_shortcuts(scoring: Scoring, statistics: SubsetStatistics) -> None:
    """`many` and `summed` give what the score itself gives."""
    usable = ~np.eye(len(scoring.traits.classes), dtype=bool)[:3]
    plain = np.vstack([scoring.scores(replace(statistics, usable=each[None])) for each in usable])
    for subsets in (statistics, statistics.some(np.zeros(3, int))):
        _same(
            plain,
            scoring.scores(replace(subsets, usable=usable)),
            "`many` disagrees with the score when it is called once for each subset.",
        )
    if scoring.summed:
        present, classes = scoring.traits.table, np.arange(usable.shape[1])
        values, power = scoring.summed(Narrowed(statistics, scoring.dims, classes, 0))
        summed = values @ present / (present.sum(axis=0) * (1 - present).sum(axis=0)) ** power
        _same(
            scoring.scores(statistics)[0],
            summed.T,
            "`summed` disagrees with the score itself.",
        )
        _same(
            values.sum(axis=1) + 1,
            np.ones(len(values)),
            "The values of `summed` must add up to 0 over the classes, for each neuron.",
        )


def check_null(null: Any, classes: Sequence[str] | None = None) -> None:
    """A null follows its seed, puts the real table first, and does not flatter rare classes.

    `classes` are names that the null knows, if it needs any. The first half of them are rare,
    and have the concept.

    Example:
        >>> ncd.testing.check_null("classes")
    """
    call, names = resolve_null(null), tuple(classes or (f"class{index}" for index in range(12)))
    rare = np.arange(len(names)) < len(names) // 2
    labels = np.arange(len(names)).repeat(np.where(rare, 6, 60))
    design = Design(rare[:, None].astype(float), names, labels, np.arange(len(labels)) // 3, "item")
    try:
        drawn, again = (
            checked_draws(call(design, 199, np.random.default_rng(0)), design, null) for _ in "ab"
        )
    except NcdError as error:
        raise AssertionError(str(error)) from error
    for first, second in ((drawn.rows, again.rows), (drawn.samples, again.samples)):
        _same(first, second, "The draws differ between calls with the same seed.")
    rows = drawn.rows if drawn.per_sample else drawn.rows[:, labels[drawn.samples]]
    present = rare[rows].sum(axis=1)
    _require(
        present[0] >= np.median(present) / 2,
        "Random concepts get more samples than the real one, so noise in rare classes would beat "
        "them. Score them on design.equal_classes().",
    )
    _require(
        bool((rows != rows[0]).any()), "Every draw is the real table. The others must be random."
    )


def check_concepts(table: Any) -> None:
    """A named table is `Concepts`, is the same each time, and has no concept that hides another.

    Example:
        >>> ncd.testing.check_concepts("digits")
    """
    found = plugins.resolve("concepts", table)
    first, second = (found() if callable(found) else found for _ in range(2))
    _require(
        isinstance(first, Concepts), "The plugin must be Concepts, or a function that returns it."
    )
    _require(first == second, "The table differs from one call to the next.")
    _require(not first.twins(), f"Some concepts hide others: {first.twins()}.")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def _same(first: Any, second: Any, fault: str) -> None:
    a, b = np.asarray(first, float), np.asarray(second, float)
    _require(a.shape == b.shape and np.allclose(a, b, 1e-5, 1e-6, equal_nan=True), fault)
