"""The first pass of an ablation, which records the intact layers on the batches."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ncd.analysis.compatibility import relabelled_like
from ncd.capture.batches import Batch, read_batch
from ncd.capture.capture import Capture
from ncd.capture.fingerprints import fingerprint
from ncd.capture.inputs import fields
from ncd.capture.loading.items import Numbered, NumberedBatches
from ncd.capture.loading.loaders import taken_apart
from ncd.capture.loading.ranks import Ranks
from ncd.capture.model import Runner
from ncd.capture.reading.layouts import Arranged, Layout
from ncd.capture.reading.reader import LayerReader
from ncd.capture.reading.samples import Samples
from ncd.capture.views import Mean
from ncd.core.errors import NcdError
from ncd.core.provenance import Provenance
from ncd.intervention.subject import Subject
from ncd.store.columns import labelled
from ncd.store.masks import MaskReader
from ncd.store.memory_sink import keep
from ncd.store.stream import NO_BATCHES, Rows, Step, Stream


class Batches:
    """A user's batches, which can be read several times. Groups that they lack are left out.

    Attributes:
        first: The batch with which the first reading begins, however a loader shuffles.
        has_indices: Whether items are numbered by their places in a dataset.
    """

    def __init__(
        self, given: Any, runner: Runner, subject: Subject, groups: Sequence[str], masks: MaskReader
    ) -> None:
        self._given = list(given) if isinstance(given, Iterator) else given
        self._keywords, self._subject, self._groups = runner.keywords, subject, groups
        self.masks = masks
        loader = taken_apart(self._given)
        self.has_indices = loader is not None and loader.index_batches is not None
        rest = iter(NumberedBatches(self._given, self._read, Ranks()))
        if (first := next(rest, None)) is None:
            raise NcdError(NO_BATCHES)
        self.first = first[0]
        self._begun: Iterator[Numbered] | None = chain([first], rest)

    def __iter__(self) -> Iterator[Numbered]:
        begun, self._begun = self._begun, None
        return begun or iter(NumberedBatches(self._given, self._read, Ranks()))

    def as_samples(self, batch: Batch) -> Batch:
        """The batch without labels per position that are only answers, such as the next tokens."""
        made = self._subject.made
        if (
            batch.labels.ndim == 1
            or self._subject.has_traits
            or (made.labelled and made.grid != ())
        ):
            return batch
        return replace(batch, labels=np.zeros(len(batch.labels), np.int64), labelled=False)

    def _read(self, raw: Any) -> Batch:
        groups = self._groups
        if isinstance(raw, tuple | list):
            held = raw[-1] if len(raw) > 1 and isinstance(raw[-1], Mapping) else {}
            groups = groups if not held and len(raw) == 2 + len(groups) else []
        else:
            held = raw if isinstance(raw, Mapping) else fields(raw)
            groups = [name for name in groups if name in held]
        masks = self.masks if all(key in held for key in self.masks.names) else None
        return read_batch(raw, groups, self._keywords, masks, needs_labels=self._subject.has_traits)


class Reading(NamedTuple):
    """How one batch's layers are read.

    Attributes:
        masks: Each layer's real positions, or None.
        kept: `items × *positions`: which are samples.
    """

    layouts: dict[str, Layout]
    masks: dict[str, torch.Tensor | None]
    kept: np.ndarray


class Survey:
    """Building it runs every batch as far as the last layer.

    Attributes:
        acts: The layers' neurons on the batches, with the dissection's merges of classes.
        means: Each neuron's mean over all real positions.
        count: The number of batches.
        label_counts: How often each label occurs.
        item_of: Each sample's item, numbered from 0.
    """

    def __init__(
        self, capture: Capture, batches: Batches, subject: Subject, classes: tuple[str, ...] | None
    ) -> None:
        self._capture, self._batches, self._checks = capture, batches, subject.made.check_rows
        self._totals: dict[str, Any] = dict.fromkeys(capture.views, 0)
        self._readings: dict[int, Reading] = {}
        self.count, self._labels = 0, Counter[Any]()
        has_labels = batches.as_samples(batches.first).labelled
        made = Provenance(
            model=type(capture.hooks.runner.model).__qualname__,
            views=capture.views,
            classes=classes if has_labels else None,
            labelled=has_labels,
            annotations=batches.masks.names if batches.first.annotations else {},
        )
        steps = (Step(0, partial(self._rows, *each)) for each in batches)
        whole = keep(Stream(steps, made, length=0, steady=lambda: True))
        self.acts = relabelled_like(subject.made, whole)
        self.label_counts = pd.Series(self._labels)
        self.means = {k: (t[:-1] / t[-1].clamp_min(1)).numpy() for k, t in self._totals.items()}

        # A loader may shuffle, so a sample is known by its item and its turn in that item.
        items = pd.Series(whole.column("item"))
        self._keys = pd.MultiIndex.from_arrays([items, items.groupby(items).cumcount()])
        self._samples = np.full(len(whole) + 1, -1)
        self._samples[self.acts.source_rows()] = np.arange(len(self.acts))
        self.item_of, distinct = pd.factorize(self.acts.column("item"))
        self._items = pd.Index(distinct)

    def reading(self, batch: Batch, numbers: np.ndarray) -> tuple[Reading, bool]:
        """How to read a batch, and whether `numbers` are those that its items had before."""
        if (reading := self._readings.get(_key(batch, numbers))) is not None:
            return reading, True
        indexed = self._batches.has_indices and bool((numbers >= 0).all())
        return self._read(self._batches.as_samples(batch))[0], indexed

    def samples(self, reading: Reading, numbers: np.ndarray) -> np.ndarray:
        """`items × *positions`: the number of each sample in `acts`, or -1."""
        kept = reading.kept.reshape(len(numbers), -1)
        turns = (numbers.repeat(kept.sum(axis=1)), (kept.cumsum(axis=1) - 1)[kept])
        found = np.full(reading.kept.shape, -1)
        found[reading.kept] = self._samples[
            self._keys.get_indexer(pd.MultiIndex.from_arrays(turns))
        ]
        return found

    def items(self, numbers: np.ndarray) -> np.ndarray:
        """Items' numbers as in `item_of`, or -1."""
        return self._items.get_indexer(pd.Index(numbers))

    def _rows(self, batch: Batch, numbers: np.ndarray) -> Rows:
        key, own = _key(batch, numbers), self._batches.as_samples(batch)
        self._readings[key], samples, taken = self._read(own)
        for layer, (_, total) in taken.items():
            self._totals[layer] += total
        counts = pd.Series(batch.labels[answered(batch.labels, batch)]).value_counts()
        self._labels.update(counts.to_dict())
        self.count += 1
        layers = {layer: rows for layer, (rows, _) in taken.items()}
        return Rows(layers, samples.columns(numbers), samples.grid)

    def _read(self, batch: Batch) -> tuple[Reading, Samples, dict[str, Any]]:
        samples, layouts, masks = Samples(batch), {}, {}

        def take(reader: LayerReader, found: Arranged) -> tuple[np.ndarray, torch.Tensor]:
            assert reader.layout
            layouts[reader.tap.name], masks[reader.tap.name] = reader.layout, found.mask
            rows = samples.rows(reader, found, checks=bool(self._checks))
            return rows.to("cpu", copy=True).numpy(), _sum_and_count(batch, found)

        taken = self._capture.read(batch, take)
        kept = np.ones(samples.labels.size, bool) if samples.keep is None else samples.keep
        return Reading(layouts, masks, kept.reshape(samples.labels.shape)), samples, taken


def answered(labels: np.ndarray, batch: Batch) -> np.ndarray:
    """Which of some labels count: those that are not marked to be dropped, and not padding."""
    keep = labelled(labels) if labels.dtype.kind in "iU" else np.ones(labels.shape, bool)
    if batch.mask is not None and batch.mask.shape == keep.shape:
        return keep & batch.mask.cpu().numpy()
    return keep


def not_the_same_items() -> NcdError:
    """The error for batches whose items cannot be told again in a second pass."""
    return NcdError(
        "The batches are read twice, and other ones came the second time, so their items cannot "
        "be matched to the concepts' sides. Pass list(batches)."
    )


def _key(batch: Batch, numbers: np.ndarray) -> int:
    return fingerprint([batch.inputs, batch.labels, batch.mask, numbers])


def _sum_and_count(batch: Batch, found: Arranged) -> torch.Tensor:
    values, keep = found.values.float(), torch.from_numpy(labelled(batch.labels))
    mask = None if found.mask is None else found.mask.to(values.device)
    if keep.shape != values.shape[:-1]:  # labels on another grid say nothing of its positions
        values = Mean()(values, mask) if found.grid else values
        keep = keep.reshape(len(keep), -1).any(1)
    elif mask is not None:
        keep = keep & mask.cpu()
    return torch.cat([values[keep].sum(0).cpu().double(), keep.sum()[None]])
