"""`ablate`: whether the model needs a concept's units more than it needs a random concept's."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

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
from ncd.intervention.first_pass import Batches, FirstPass
from ncd.intervention.outcomes import LABEL, PREDICTION, Criterion, Metric, Predict
from ncd.intervention.removal import check_invertible
from ncd.intervention.second_pass import SecondPass
from ncd.intervention.subject import subject_of
from ncd.intervention.table import doubts, notes, table_of
from ncd.printing.containers import summarised
from ncd.printing.summaries import of_ablation
from ncd.probing.result import Probes
from ncd.store.masks import MaskReader

MODES = ("zero", "mean")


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
        by: The independent unit that random concepts move, unless they permute classes. By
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
        `draws` counts the random concepts, and `null` says what they permute. `random_on` with its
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
    runner = Runner(model, forward)
    made, faults = subject.made, dict(subject.faults)
    if made.weights and made.weights != runner.weights():
        faults["weights"] = "This model has other weights than the dissected one."
    differences = allowed(faults, allow)
    names = made.classes if classes is None else class_names(classes)
    criterion = Criterion(metric, target, predict, names, shift)
    keys = as_list(made.groups if groups is None else groups)
    if target not in (None, LABEL, PREDICTION, *keys):
        keys.append(target)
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
        first = FirstPass(capture, read, subject, names)
        controls = Controls(first, annotations, by, draws, seed)
        for tap in capture.readers:
            check_invertible(tap, controls.bases().get(tap.name))
        tests = [controls.draw(concept) for concept in subject.concepts]
        used = controls.bases()
        for basis in used.values():
            stack.enter_context(basis.at_rest())
        means = {layer: first.means(layer, used.get(layer)) for layer in subject.layers}
        fills = [means if mode == "mean" else None for mode in modes]
        sums = SecondPass(first, criterion, controls.sets, used, fills)

    table = table_of(tests, modes, sums, criterion.target != PREDICTION)
    said = list(doubts(table, sums, draws))
    for doubt in said:
        warnings.warn(doubt, NcdWarning, stacklevel=2)
    said += [*notes(table, subject.has_traits), *dict.fromkeys(controls.notes)]
    if criterion.is_assumed and not callable(metric) and not predict:
        said.append(
            "The batches have no labels, so the output was read as scores of classes, and the "
            "damage is against the intact model's top class. If the output is something else, such "
            "as a regression, pass a `metric` of your own."
        )
    table.attrs = {
        **sums.intact_measures(),
        "metric": metric if isinstance(metric, str) else "metric",
        "target": criterion.target,
        "shift": bool(criterion.shift),
        "draws": draws,
        "seed": seed,
        "replayed": sums.replay.works,
        "allowed": differences,
        "notes": said,
    }
    if subject.found:
        table.attrs["dissection"] = subject.found.fingerprint
    return summarised(table, of_ablation)
