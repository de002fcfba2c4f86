"""Runs a model with chosen units removed, and counts what it still gets right."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ncd.analysis.dissection import Dissection
from ncd.capture.batches import Batch, read_batch
from ncd.capture.capture import Capture, capturing
from ncd.capture.fingerprints import fingerprint
from ncd.capture.model import Runner
from ncd.capture.outputs import Leaf, element, leaves
from ncd.capture.reading.layouts import Arranged
from ncd.capture.reading.reader import LayerReader
from ncd.capture.taps import Tap
from ncd.capture.views import Mean
from ncd.core.errors import NcdError
from ncd.core.progress import progress_bar
from ncd.store.columns import class_codes, label_column, labelled

MODES = ("zero", "mean")
Units = dict[str, np.ndarray]
Predict = Callable[[Any], Any]


def run_trials(
    runner: Runner,
    batches: Iterable[Any],
    groups: Sequence[str],
    dissection: Dissection,
    trials: Sequence[tuple[Units, str]],
    classes: Sequence[str] | None,
    predict: Predict | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Per class: the right answers of the whole model and then of each trial; and the samples."""

    def read() -> Iterator[Batch]:
        for raw in batches:
            present = [key for key in groups if isinstance(raw, Mapping) and key in raw]
            if len((batch := read_batch(raw, present, runner.keywords)).labels):
                yield batch

    if (first := next(read(), None)) is None:
        raise NcdError("There are no batches. A generator can be used only once.")
    layers = list(dict.fromkeys(layer for units, _ in trials for layer in units))
    made = dissection.provenance
    views = {k: f"mean:{v.layout}" if v.layout else "mean" for k, v in made.views.items()}
    views = {layer: views.get(layer, "mean") for layer in layers}
    checks = bool(made.check_rows)
    with (
        runner.observing(),
        capturing(runner, layers, views, first, classes=classes, check_rows=checks) as capture,
    ):
        _check_units(capture, first, dissection)
        _check_read(capture, first)
        means = _means(capture, read()) if any(mode == "mean" for _, mode in trials) else {}
        removals = [(units, means if mode == "mean" else {}) for units, mode in [({}, ""), *trials]]
        correct = np.zeros((len(removals) + 1, len(classes or ())), int)
        with progress_bar("Ablating", None, "passes") as bar:
            for batch in read():
                keep, truth = _truth(batch, classes)
                size = max(correct.shape[1], truth.max(initial=0) + 1)
                correct = np.pad(correct, ((0, 0), (0, size - correct.shape[1])))
                correct[-1] += np.bincount(truth, minlength=size)
                capture.read(batch, lambda *_: None)  # which learns what is new in this batch
                for row, removal in zip(correct, removals, strict=False):
                    output = _without(capture, batch, *removal)
                    guesses = _guesses(output, batch, classes, predict)[keep]
                    row += np.bincount(truth[guesses == truth], minlength=size)
                    bar.update()
    return correct[:-1], correct[-1]


def _check_units(capture: Capture, batch: Batch, dissection: Dissection) -> None:
    for layer, units in capture.read(batch, lambda _, found: found.values.shape[-1]).items():
        run = dissection.layers.get(layer)
        if run is None or units != run.stop - run.start:
            raise NcdError(
                f"The units of layer {layer!r} in this model are not the dissected ones. "
                "Ablation needs the same model, and a view that keeps a layer's units."
            )


def _check_read(capture: Capture, batch: Batch) -> None:
    """Refuse a tensor that the model ignores for another of the same module, as with an LSTM."""

    def output(units: Units) -> int:
        return fingerprint(_without(capture, batch, units, {}))

    for tap, reader in capture.readers.items():
        if tap.site.tensors > 1 and output({tap.name: np.arange(reader.units)}) == output({}):
            raise NcdError(
                f"Removing all of layer {tap.name!r} changes nothing: the model reads another of "
                "that module's tensors. Dissect the one that it reads, such as 'rnn:output.1.0'."
            )


def _means(capture: Capture, batches: Iterator[Batch]) -> dict[str, torch.Tensor]:
    """Each unit's mean over the labelled samples."""

    def sum_and_count(batch: Batch, _: LayerReader, found: Arranged) -> torch.Tensor:
        values, keep = found.values.float(), torch.from_numpy(labelled(batch.labels))
        mask = None if found.mask is None else found.mask.to(values.device)
        if keep.shape != values.shape[:-1]:  # labels on another grid say nothing of its positions
            values = Mean()(values, mask) if found.grid else values
            keep = keep.reshape(len(keep), -1).any(1)
        elif mask is not None:
            keep = keep & mask.cpu()
        rows = values[keep]
        return torch.cat([rows.sum(0).cpu().double(), keep.sum()[None]])

    totals: dict[str, Any] = dict.fromkeys(capture.views, 0)
    for batch in batches:
        for layer, own in capture.read(batch, partial(sum_and_count, batch)).items():
            totals[layer] += own
    return {layer: total[:-1] / total[-1].clamp_min(1) for layer, total in totals.items()}


def _without(capture: Capture, batch: Batch, units: Units, means: dict[str, torch.Tensor]) -> Any:
    """The model's output when some units are set to their means, or to 0."""

    def removed(tap: Tap, value: Leaf) -> Leaf | None:
        if tap.name not in units:
            return None
        index, layout = torch.from_numpy(units[tap.name]), capture.readers[tap].layout
        assert layout

        def changed(tensor: torch.Tensor) -> torch.Tensor:
            result = tensor.clone()
            view = layout.units_last(tap.name, result, len(batch.labels)) if layout.fold else result
            sizes = view.shape[-max(len(layout.unit_axes), 1) :]
            where: Any = (..., *torch.unravel_index(index, sizes))
            view[where] = means[tap.name][index].to(result) if means else 0
            return result

        if isinstance(value, PackedSequence):
            return value._replace(data=changed(value.data))
        if value.is_nested:
            items = [changed(item) for item in value.unbind()]
            return torch.nested.as_nested_tensor(items, layout=value.layout)
        return changed(value)

    return capture.hooks.run(batch.inputs, removed)


def _truth(batch: Batch, classes: Sequence[str] | None) -> tuple[np.ndarray, np.ndarray]:
    """Which labels count, and the output index of each."""
    keep = labelled(batch.labels)
    if batch.mask is not None and batch.mask.shape == keep.shape:
        keep = keep & batch.mask.cpu().numpy()
    labels = batch.labels[keep]
    if classes is not None:
        return keep.ravel(), class_codes(labels, classes, indexed=True).astype(int)
    if labels.dtype.kind == "U":
        raise NcdError(
            "The labels are names. Pass `classes`: the names of the model's outputs, in order."
        )
    return keep.ravel(), labels


def _guesses(
    output: Any, batch: Batch, classes: Sequence[str] | None, predict: Predict | None
) -> np.ndarray:
    shape = batch.labels.shape[:1] if batch.labels.shape[1:] == (1,) else batch.labels.shape
    if predict:
        guesses = label_column(predict(output))
        if guesses.dtype.kind == "U":
            raise NcdError("`predict` must give class indices, not names.")
        if guesses.shape not in (shape, batch.labels.shape):
            raise NcdError(f"`predict` gave the shape {guesses.shape}, for labels of {shape}.")
        return guesses.ravel()
    scores = element(output, ("logits",))
    tensors = [
        t for _, t in leaves(output if scores is None else scores) if isinstance(t, torch.Tensor)
    ]
    least = max(2, batch.labels.max() + 1 if batch.labels.dtype.kind == "i" else 0)
    readings = [
        (tensor, axis)
        for tensor in tensors
        for axis in {1, tensor.ndim - 1}
        if 0 < axis < tensor.ndim
        and (*tensor.shape[:axis], *tensor.shape[axis + 1 :]) in (shape, batch.labels.shape)
        and (tensor.shape[axis] == len(classes) if classes else tensor.shape[axis] >= least)
    ]
    if len(readings) != 1:
        raise NcdError(
            f"The model's output has the shapes {[tuple(t.shape) for t in tensors[:6]]}, and it is "
            f"not clear how that scores the classes for labels of the shape {shape}. "
            "Pass predict=lambda output: class indices."
        )
    logits, axis = readings[0]
    return logits.argmax(axis).cpu().numpy().ravel()
