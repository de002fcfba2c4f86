"""`ablate`: whether the model needs a concept's detectors more than it needs other neurons."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from ncd.analysis.belonging import Allow, allowed
from ncd.analysis.dissection import Dissection, require_dissection
from ncd.capture.calling import Forward
from ncd.capture.model import Runner
from ncd.capture.removal import MODES, Predict, Units, run_trials
from ncd.core.checks import MAX_DRAWS, as_list, whole_number
from ncd.core.errors import NcdError, NcdWarning, unknown
from ncd.core.names import class_names
from ncd.method.overlap import ratio
from ncd.method.significance import BAND


def ablate(
    model: nn.Module,
    batches: Iterable[Any],
    dissection: Dissection,
    *,
    concepts: Sequence[str] | None = None,
    layers: Sequence[str] | None = None,
    modes: Sequence[str] = MODES,
    draws: int = 39,
    seed: int = 0,
    classes: Sequence[Any] | None = None,
    groups: Sequence[str] | None = None,
    forward: Forward | None = None,
    predict: Predict | None = None,
    allow: Allow = (),
) -> pd.DataFrame:
    """Remove each signed concept's detectors from the live model, beside random neurons.

    Damage is the fall in accuracy, with every class weighing the same. It costs `draws + 1`
    forward passes over `batches` for each signed concept and mode, so a few thousand held-out
    samples are the usual choice.

    Args:
        model: The model that was dissected. It is left as it was found.
        batches: As for `ncd.record`.
        dissection: The detectors.
        concepts: Which concepts to test. By default, all that have detectors.
        layers: Which layers' detectors to remove. By default, all.
        modes: `"zero"`, and `"mean"` (each unit's mean over `batches`).
        draws: How many random sets to remove. Each has as many live neurons in each layer.
        seed: Seeds the random sets.
        classes: The names of the model's outputs, in order. By default, those of the recording.
        groups: The keys of a mapping batch that are not for the model. By default, as recorded.
        forward: As for `ncd.record`.
        predict: Turns the model's output into class indices shaped like the labels. By default,
            the argmax of its `logits` or its first tensor.
        allow: `"weights"` accepts a model with other weights than the dissected one.

    Returns:
        A row per `concept`, `sign` and `mode`, with the number of `detectors` removed.
        `damage_on` is on the classes of the detectors' side of the concept, and `damage_off` on
        the other side. `random_on` and `random_off` are the random sets' means, and
        `random_on_low` to `random_on_high` their 95% band. `p_value` is the share of sets that
        do as much damage on the classes; `p_selective` asks it of `damage_on - damage_off`.
    """
    require_dissection(dissection)
    draws, seed = whole_number("draws", draws, 1, MAX_DRAWS), whole_number("seed", seed, 0)
    modes = as_list(modes)
    if not modes or set(modes) - set(MODES):
        raise NcdError(f"`modes` are 'zero' and 'mean', not {modes!r}.")
    detectors = _chosen(dissection, concept=concepts, layer=layers)
    made = dissection.provenance
    names = made.classes if classes is None else class_names(classes)
    keys = made.groups if groups is None else groups
    batches = list(batches) if isinstance(batches, Iterator) else batches
    runner = Runner(model, forward)
    other = made.weights not in (None, runner.weights())
    faults = {"weights": "This model has other weights than the dissected one."} if other else {}
    differences = allowed(faults, allow)

    random = np.random.default_rng(seed)
    signed = list(detectors.groupby(["concept", "sign"]))
    sets = [_with_random_sets(dissection, rows, draws, random) for _, rows in signed]
    trials = [(units, mode) for own in sets for mode in modes for units in own]
    correct, counts = run_trials(runner, batches, keys, dissection, trials, names, predict)

    outputs = names or [str(index) for index in range(len(counts))]
    merged = made.relabelled
    labels = [str(label) for label in dissection.profile["label"].values]
    traits = dissection._traits
    place = pd.Index(labels).get_indexer(pd.Index([merged.get(name, name) for name in outputs]))
    if (place[counts > 0] < 0).all():
        raise NcdError("No label of the batches is a class of the dissection. Pass `classes`.")
    belongs = place[:, None] == np.arange(len(labels))
    accuracy = ratio(correct @ belongs, counts @ belongs)
    if (baseline := float(np.nanmean(accuracy[0]))) < 1.2 / len(counts):
        message = f"The whole model is only {baseline:.0%} accurate, so there is little to damage."
        warnings.warn(f"{message} Check `classes` and `predict`.", NcdWarning, stacklevel=2)
    damage = (accuracy[0] - accuracy[1:]).reshape(len(signed), len(modes), draws + 1, -1)
    rows = []
    for ((concept, sign), own), per_mode in zip(signed, damage, strict=True):
        cells = np.where(
            np.isnan(accuracy[0]),
            np.nan,
            traits.cells[:, traits.families.concepts.index(str(concept))],
        )
        for mode, lost in zip(modes, per_mode, strict=True):
            on, off = (
                ratio(lost[:, side].sum(axis=1), side.sum())
                for side in (cells == (sign == 1), cells == (sign != 1))
            )
            rows.append(
                {
                    "concept": concept,
                    "sign": sign,
                    "mode": mode,
                    "detectors": len(own),
                    **_summary(on, off),
                }
            )
    table = pd.DataFrame(rows)
    table.attrs = {"draws": draws, "seed": seed, "accuracy": baseline}
    table.attrs |= {"dissection": dissection.fingerprint, "allowed": differences}
    return table


def _chosen(dissection: Dissection, **wanted: Sequence[str] | None) -> pd.DataFrame:
    detectors = dissection.detectors
    for column, names in wanted.items():
        if names is not None:
            listed, known = as_list(names), dissection.evidence[column].values
            if missing := [name for name in listed if name not in known]:
                raise unknown(f"dissected {column}", missing[0], known)
            detectors = detectors[detectors[column].isin(listed)]
    if detectors.empty:
        raise NcdError("There are no detectors to ablate.")
    return detectors


def _with_random_sets(
    dissection: Dissection, detectors: pd.DataFrame, draws: int, random: np.random.Generator
) -> list[Units]:
    """The detectors, and then random sets of live neurons with as many in each layer."""
    real = {
        str(layer): rows["unit"].to_numpy(copy=True) for layer, rows in detectors.groupby("layer")
    }
    dead = dissection.profile["dead"].values
    live = {layer: np.flatnonzero(~dead[dissection.layers[layer]]) for layer in real}
    return [real] + [
        {
            layer: random.choice(live[layer], len(units), replace=False)
            for layer, units in real.items()
        }
        for _ in range(draws)
    ]


def _summary(on: np.ndarray, off: np.ndarray) -> dict[str, float]:
    """The damage of the detectors, which come first, beside that of the random sets."""

    def p_value(damage: np.ndarray) -> float:
        return np.nan if np.isnan(damage[0]) else float((damage >= damage[0] - 1e-12).mean())

    low, high = np.quantile(on[1:], BAND)
    return {
        "damage_on": on[0],
        "damage_off": off[0],
        "random_on": on[1:].mean(),
        "random_off": off[1:].mean(),
        "random_on_low": low,
        "random_on_high": high,
        "p_value": p_value(on),
        "p_selective": p_value(on - off),
    }
