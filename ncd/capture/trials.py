"""Runs a model with chosen units removed, and counts what it still gets right."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ncd.analysis.dissection import Dissection
from ncd.capture.batches import Batch, read_batch
from ncd.capture.fingerprints import fingerprint
from ncd.capture.hooks import Hooks
from ncd.capture.model import Runner
from ncd.capture.outputs import Leaf, element, leaves
from ncd.capture.samples import Samples
from ncd.capture.taps import Tap, make_taps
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
    with (
        runner.observing(),
        Hooks(runner, _taps(runner, dissection, layers, first)).attached() as hooks,
    ):
        _check_read(hooks, first)
        means = _means(hooks, read()) if any(mode == "mean" for _, mode in trials) else {}
        handlers = [
            partial(_removed, units, means if mode == "mean" else {})
            for units, mode in [({}, ""), *trials]
        ]
        correct = np.zeros((len(handlers) + 1, len(classes or ())), int)
        with progress_bar("Ablating", None, "passes") as bar:
            for batch in read():
                keep, truth = _truth(batch, classes)
                size = max(correct.shape[1], truth.max(initial=0) + 1)
                correct = np.pad(correct, ((0, 0), (0, size - correct.shape[1])))
                correct[-1] += np.bincount(truth, minlength=size)
                for row, handler in zip(correct, handlers, strict=False):
                    output = hooks.run(batch.inputs, handler, copy=True)
                    guesses = _guesses(output, batch, classes, predict)[keep]
                    row += np.bincount(truth[guesses == truth], minlength=size)
                    bar.update()
    return correct[:-1], correct[-1]


def _taps(runner: Runner, dissection: Dissection, layers: list[str], first: Batch) -> list[Tap]:
    """The dissected layers, with the layouts that they were recorded in."""
    views = dissection.provenance.views
    layouts = {layer: view.layout for layer, view in views.items() if layer in layers}
    taps = make_taps(runner, layers, {k: v for k, v in layouts.items() if v}, first)
    for tap in taps:
        run = dissection.layers.get(tap.name)
        if run is None or tap.site.seen.shape[tap.unit_axis] != run.stop - run.start:
            raise NcdError(
                f"The units of layer {tap.name!r} in this model are not the dissected ones. "
                "Ablation needs the same model, and a view that keeps a layer's units."
            )
    return taps


def _check_read(hooks: Hooks, batch: Batch) -> None:
    """Refuse a tensor that the model ignores for another of the same module, as with an LSTM."""

    def output(units: Units) -> int:
        return fingerprint(hooks.run(batch.inputs, partial(_removed, units, {}), copy=True))

    for tap in hooks.taps:
        every = {tap.name: np.arange(tap.site.seen.shape[tap.unit_axis])}
        if tap.site.tensors > 1 and output(every) == output({}):
            raise NcdError(
                f"Removing all of layer {tap.name!r} changes nothing: the model reads another of "
                "that module's tensors. Dissect the one that it reads, such as 'rnn:output.1.0'."
            )


def _means(hooks: Hooks, batches: Iterator[Batch]) -> dict[str, torch.Tensor]:
    """Each unit's mean over the labelled samples."""
    sums: dict[str, Any] = dict.fromkeys((tap.name for tap in hooks.taps), 0)
    counts = dict.fromkeys(sums, 0)

    def add(batch: Batch, tap: Tap, value: Leaf) -> None:
        shape = tap.arranged(value, len(batch.labels))[0].shape
        if batch.labels.shape != shape[:-1]:  # labels on another grid say nothing of its positions
            by_item = labelled(batch.labels).reshape(len(batch.labels), -1).any(axis=1)
            batch, tap = replace(batch, labels=by_item.astype(int) - 1), replace(tap, view=Mean())
        rows = Samples(batch, hooks).rows(tap, value)
        sums[tap.name] += rows.sum(0).cpu().double()
        counts[tap.name] += len(rows)

    for batch in batches:
        hooks.run(batch.inputs, partial(add, batch), copy=True)
    return {layer: total / max(counts[layer], 1) for layer, total in sums.items()}


def _removed(units: Units, means: dict[str, torch.Tensor], tap: Tap, value: Leaf) -> Leaf | None:
    """A copy of a layer's tensor with some units set to their means, or to 0."""
    if tap.name not in units:
        return None
    index = torch.from_numpy(units[tap.name])

    def changed(tensor: torch.Tensor, axis: int) -> torch.Tensor:
        result = tensor.clone()
        result.movedim(axis, -1)[..., index] = means[tap.name][index].to(result) if means else 0
        return result

    if isinstance(value, PackedSequence):
        return value._replace(data=changed(value.data, -1))
    if value.is_nested:
        return torch.nested.as_nested_tensor(
            [changed(item, -1) for item in value.unbind()], layout=value.layout
        )
    return changed(value, tap.unit_axis)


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
