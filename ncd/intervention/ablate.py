"""`ablate`: whether the model needs a concept's units more than it needs a random concept's."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from ncd.analysis.compatibility import Allow, allowed
from ncd.analysis.dissection import Dissection
from ncd.capture.calling import Forward
from ncd.capture.capture import capturing
from ncd.capture.model import Runner
from ncd.concepts import Concepts
from ncd.core.checks import MAX_DRAWS, as_list, whole_number
from ncd.core.errors import NcdError, NcdWarning
from ncd.core.names import class_names
from ncd.intervention.controls import Controls
from ncd.intervention.outcomes import LABEL, MEASURES, PREDICTION, Judge, Metric, Predict
from ncd.intervention.removal import MODES, check_invertible
from ncd.intervention.subject import Subject, subject_of
from ncd.intervention.survey import Batches, Survey
from ncd.intervention.table import doubts, notes, table_of
from ncd.intervention.trials import Trials
from ncd.printing.containers import summarised
from ncd.printing.summaries import of_ablation
from ncd.probing.result import Probes
from ncd.store.activations import Activations
from ncd.store.bases import Basis, as_basis, dense
from ncd.store.masks import MaskReader


def ablate(
    model: nn.Module,
    batches: Iterable[Any],
    dissection: Dissection | Probes | pd.DataFrame | Mapping[str, Any],
    *,
    concepts: Sequence[str] | None = None,
    layers: Sequence[str] | None = None,
    modes: Sequence[str] = MODES,
    metric: Metric = "accuracy",
    target: str | None = None,
    draws: int = 39,
    seed: int = 0,
    annotations: Any = None,
    by: str | None = None,
    bases: Mapping[str, Any] | None = None,
    view: Any = None,
    classes: Sequence[Any] | None = None,
    groups: Sequence[str] | None = None,
    forward: Forward | None = None,
    predict: Predict | None = None,
    shift: bool | None = None,
    allow: Allow = (),
) -> pd.DataFrame:
    """Remove each signed concept's units from the live model, beside those of random concepts.

    The part of the model after the first ablated layer runs up to `2 * draws + 1` times for each
    signed concept and mode, so a few thousand held-out samples are the usual choice.

    Args:
        model: The model that was dissected. It is left as it was found.
        batches: As for `ncd.record`. They are read twice.
        dissection: What to remove: a dissection's detectors; the directions of `ncd.probe`'s
            result; a table with `layer`, `unit` and perhaps `concept` and `sign`; `{layer: units}`;
            or directions as `{layer: DataFrame}`, with a column for each concept.
        concepts: Which concepts to test. By default, all that have units.
        layers: From which layers to remove them. By default, all.
        modes: `"zero"`, and `"mean"` (each unit's mean over `batches`).
        metric: What damage is: the fall in `"accuracy"` or in the right class's `"probability"`,
            the rise in `"loss"`, or the fall in `metric(output, target)`, which gives a value for
            each item or position. For traits of classes, every class weighs the same.
        target: The right answers: `"label"`, the name of a group, or `"prediction"` for the intact
            model's own. That is the default without labels, if the output is named `logits`, holds
            probabilities or their logarithms, or fits `classes`. A function as `metric` then gets
            the intact model's output, whatever that is.
        draws: How many random concepts to try, and how many sets of random units.
        seed: Seeds them.
        annotations: Where the concepts are in `batches`, as for `ncd.dissect`; or the keys of their
            masks, as for `ncd.record`. By default, they come from where the dissected ones came.
        by: The independent unit that random concepts move, unless they deal out classes. By
            default it is the dissection's, or else the item.
        bases: `{layer: basis}`, for the features of a loaded dissection or of a list.
        view: As for `ncd.record`, for units that come without a dissection.
        classes: The names of the model's outputs, in order. By default, those of the recording.
        groups: The keys of a batch that are not for the model. By default, as recorded.
        forward: As for `ncd.record`.
        predict: Turns the model's output into class indices shaped like the labels. By default,
            the argmax of its `logits` or its only fitting tensor.
        shift: Whether each output answers for the next position's label. By default it does if
            the labels repeat the input tokens and the model does not look ahead.
        allow: `"weights"` or `"bases"` accepts others than the dissected ones. `"views"` states
            that a view of your own only pools positions.

    Returns:
        A row per `concept`, `sign` and `mode`, with the number of `detectors` removed.
        `damage_on` is on the units' side of the concept, and `damage_off` on the other side.
        `chance_on` is what random concepts' best units do on their own sides, with its 95% band
        from `chance_on_low` to `chance_on_high`. `p_value` is the share of them that do as much,
        `p_adjusted` is corrected for all rows, and `p_selective` tests `damage_on - damage_off`.
        `draws` counts the random concepts, and `null` says what they deal out. `random_on` with its
        band, `random_off` and `p_neurons` are for random units. `accuracy`, `loss` and
        `probability` are the intact model's on the side, each beside its `_change`. `attrs` has
        those three for all outputs, and the `notes`. `guessing` is true if the intact model does
        hardly better than chance.

    Example:
        This model predicts class 1 where its neuron 1 is active, which is for loud clips.

        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.ReLU())
        >>> loud = torch.arange(60) % 2
        >>> batches = [(torch.eye(2)[loud], loud, {"loud": loud.bool()})]
        >>> found = ncd.dissect(ncd.record(model, batches, "0"), ["loud"])
        >>> damage = ncd.ablate(model, batches, found, modes=["zero"])
        >>> damage.query("sign == 1")[["concept", "damage_on", "damage_off", "p_value"]]
          concept  damage_on  damage_off  p_value
        1    loud        1.0         0.0    0.025
    """
    draws, seed = whole_number("draws", draws, 1, MAX_DRAWS), whole_number("seed", seed, 0)
    modes = as_list(modes)
    if not modes or set(modes) - set(MODES):
        raise NcdError(f"`modes` are 'zero' and 'mean', not {modes!r}.")
    subject = subject_of(dissection, concepts, layers, bases, view)
    if isinstance(annotations, Concepts) and not subject.found:  # their sides follow the labels
        subject = replace(subject, made=replace(subject.made, labelled=True))
    made, runner, faults = subject.made, Runner(model, forward), dict(subject.faults)
    if made.weights and made.weights != runner.weights():
        faults["weights"] = "This model has other weights than the dissected one."
    differences = allowed(faults, allow)
    names = made.classes if classes is None else class_names(classes)
    judge = Judge(metric, target, predict, names, shift)
    keys = as_list(made.groups if groups is None else groups)
    keys += [target] * (target not in (None, LABEL, PREDICTION, *keys))
    masks = MaskReader(annotations if isinstance(annotations, Mapping) else made.annotations, keys)
    read = Batches(batches, runner, subject, keys, masks)

    with ExitStack() as stack:
        stack.enter_context(runner.observing())
        options: dict[str, Any] = {"classes": names, "check_rows": bool(made.check_rows)}
        capture = stack.enter_context(
            capturing(runner, subject.layers, subject.view, read.as_samples(read.first), **options)
        )
        if capture.fails_later:
            raise NcdError(
                "The model fails after the ablated layers, and an ablation needs its output. Give "
                "it all of its inputs, such as `decoder_input_ids`, or pass a `forward` that runs "
                "only the part that you mean, such as its encoder."
            )
        survey = Survey(capture, read, subject, names)
        acts = _units_on_batches(subject, survey.acts)
        controls = Controls(subject, survey, acts, annotations, by, draws, seed)
        for tap in capture.readers:
            check_invertible(tap, controls.bases().get(tap.name))
        live, means = _live_and_means(subject, acts)
        contests = [controls.contest(each, live) for each in subject.targets]
        for layer, basis in (used := controls.bases()).items():
            stack.enter_context(basis.at_rest())
            if basis.is_affine:
                means[layer] = dense(basis.split(survey.means[layer][None]).features)[0]
        values = [survey.means | means if mode == "mean" else None for mode in modes]
        trials = Trials(capture, survey, subject, judge, contests, used)
        sums = trials.run(read, values)

    table = table_of(contests, modes, sums, judge.target != PREDICTION)
    for doubt in (said := list(doubts(table, sums, draws))):
        warnings.warn(doubt, NcdWarning, stacklevel=2)
    said += [*notes(table, subject.has_traits), *dict.fromkeys(controls.notes)]
    if judge.is_assumed and not callable(metric) and not predict:
        said.append(
            "The batches have no labels, so the output was read as scores of classes, and the "
            "damage is against the intact model's top class. If the output is something else, such "
            "as a regression, pass a `metric` of your own."
        )
    weighted, plain = sums.whole[:, 1:-1] / np.maximum(sums.whole[:, -1:], 1e-30)
    table.attrs = dict(zip(MEASURES, map(float, (weighted[0], *plain[1:])), strict=True))
    table.attrs |= {
        "metric": metric if isinstance(metric, str) else "metric",
        "target": judge.target,
        "shift": bool(judge.shift),
        "draws": draws,
        "seed": seed,
        "replayed": trials.replay.works,
        "allowed": differences,
        "notes": said,
    }
    table.attrs |= {"dissection": subject.found.fingerprint} if subject.found else {}
    return summarised(table, of_ablation)


def _units_on_batches(subject: Subject, neurons: Activations) -> Activations:
    """The neurons or features that the subject's units count through."""
    if lacking := [layer for layer in subject.layers if layer not in neurons.layers]:
        raise NcdError(f"Layer {lacking[0]!r} is not one layer's exact name. See ncd.list_layers.")
    bases: dict[str, Basis | None] = dict.fromkeys(neurons.layers)
    bases |= {k: as_basis(v, k, neurons.source(k).units) for k, v in subject.bases.items()}
    acts = neurons.project(bases) if subject.bases else neurons
    for layer in acts.layers:
        units, run = acts.source(layer).units, subject.found and subject.found.layers[layer]
        if run and units != run.stop - run.start:
            raise NcdError(
                f"The units of layer {layer!r} in this model are not the dissected ones. "
                "Ablation needs the same model, and a view that keeps a layer's units."
            )
        most = max(each.units[layer][-1] for each in subject.targets if layer in each.units)
        if most >= units and not subject.directions:
            raise NcdError(f"Layer {layer!r} has the units 0 to {units - 1}, and no unit {most}.")
    return acts


def _live_and_means(
    subject: Subject, acts: Activations
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Per layer, which units are not always 0. Per layer of features, their means."""
    live, means, rows = {}, {}, acts.source_rows()
    for layer in acts.layers:
        source = acts.source(layer)
        live[layer], sums = np.zeros(source.units, bool), np.zeros(source.units)
        for start in range(0, source.units, source.tile):
            units = slice(start, min(start + source.tile, source.units))
            for first, band, wanted in source.bands(units.start, units.stop, rows):
                values = band[rows[wanted] - first]
                acts.require_finite(layer, values, rows[wanted])
                live[layer][units] |= values.any(axis=0)
                sums[units] += values.sum(axis=0, dtype=float)
        if found := subject.found:
            live[layer] = ~found.profile["dead"].values[found.layers[layer]]
        if layer in acts._bases:
            means[layer] = sums / len(rows)
    return live, means
