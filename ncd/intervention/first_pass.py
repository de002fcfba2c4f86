"""The first pass of an ablation, which records the intact layers on the batches."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch

from ncd.analysis.clusters import groups_of
from ncd.analysis.compatibility import relabelled_like
from ncd.capture.batches import Batch, read_batch
from ncd.capture.capture import Capture
from ncd.capture.fingerprints import fingerprint
from ncd.capture.inputs import fields
from ncd.capture.loading.items import Numbered, NumberedBatches
from ncd.capture.loading.loaders import taken_apart
from ncd.capture.loading.ranks import Ranks
from ncd.capture.model import Runner
from ncd.capture.reading.layouts import Arranged
from ncd.capture.reading.reader import LayerReader
from ncd.capture.reading.samples import Samples
from ncd.capture.views import Mean
from ncd.core.errors import NcdError
from ncd.core.provenance import Provenance
from ncd.intervention.outcomes import answered
from ncd.intervention.removal import BatchLayout
from ncd.intervention.sides import Outputs
from ncd.intervention.subject import Subject
from ncd.store.activations import Activations
from ncd.store.bases import Basis, dense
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


class FirstPass:
    """Building it runs every batch as far as the last layer.

    Attributes:
        acts: The subject's neurons or features, with the dissection's merges of classes.
        live: Per layer, which of those are not always 0.
        count: The number of batches.
        item_of: Each sample's item, numbered from 0.
    """

    def __init__(
        self, capture: Capture, batches: Batches, subject: Subject, classes: tuple[str, ...] | None
    ) -> None:
        self.capture, self.batches, self.subject, self._names = capture, batches, subject, classes
        # Per layer, each neuron's sum over all real positions, and then the number of those.
        self._totals: dict[str, Any] = dict.fromkeys(capture.views, 0)
        self._layouts: dict[int, BatchLayout] = {}
        self._label_counts = Counter[Any]()
        self.count = 0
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
        neurons = relabelled_like(subject.made, whole)

        # A loader may shuffle, so a sample is known by its item and its turn in that item.
        items = pd.Series(whole.column("item"))
        self._keys = pd.MultiIndex.from_arrays([items, items.groupby(items).cumcount()])
        self._samples = np.full(len(whole) + 1, -1)
        self._samples[neurons.source_rows()] = np.arange(len(neurons))
        self.item_of, distinct = groups_of(neurons, "item")
        self._items = pd.Index(distinct)

        self.acts = subject.units_of(neurons)
        self.live: dict[str, np.ndarray] = {}
        self._sample_means: dict[str, np.ndarray] = {}
        for layer in self.acts.layers:
            self.live[layer], self._sample_means[layer] = _live_and_means(self.acts, layer)
            if found := subject.found:
                self.live[layer] = ~found.profile["dead"].values[found.layers[layer]]

    def means(self, layer: str, basis: Basis | None) -> np.ndarray:
        """Each unit's mean over all real positions, or over samples if its basis is not affine."""
        if basis and not basis.is_affine:
            return self._sample_means[layer]
        total = self._totals[layer]
        means: np.ndarray = (total[:-1] / total[-1].clamp_min(1)).numpy()
        return dense(basis.split(means[None]).features)[0] if basis else means

    def layout(self, batch: Batch, numbers: np.ndarray) -> tuple[BatchLayout, bool]:
        """A batch's layout, and whether `numbers` are those that its items had before."""
        if (layout := self._layouts.get(_key(batch, numbers))) is not None:
            return layout, True
        indexed = self.batches.has_indices and bool((numbers >= 0).all())
        return self._read(self.batches.as_samples(batch))[0], indexed

    def locate(
        self, kept: np.ndarray, batch: Batch, layout: BatchLayout, numbers: np.ndarray | None
    ) -> Outputs:
        """Where the `kept` outputs of a batch lie. `numbers` are its items', if they are known."""
        items = samples = classes = None
        if numbers is not None:
            items = self._items.get_indexer(pd.Index(numbers))[np.nonzero(kept)[0]]
            grid, own = layout.kept.shape, kept.shape
            resampled = len(grid) == len(own) and all(t.resamples for t in self.capture.readers)
            if len(grid) > 1 and (grid == own or resampled):
                axes = zip(np.nonzero(kept), grid, own, strict=True)
                nearest = tuple((2 * at + 1) * size // (2 * among) for at, size, among in axes)
                samples = self._samples_at(layout, numbers)[nearest]
        if self.subject.has_traits and batch.labels.size == kept.size:
            classes = self._classes(batch.labels.reshape(kept.shape)[kept])
        return Outputs(items, samples, classes)

    def weights(self, classes: np.ndarray) -> np.ndarray:
        """For outputs of those classes, the weights with which every class weighs the same."""
        labels = pd.Series(self._label_counts)
        places = self._classes(labels.index.to_numpy()) + 1
        counts = np.bincount(places, labels, classes.max(initial=0) + 2)
        return (classes >= 0) / np.maximum(counts[classes + 1], 1)

    def _classes(self, labels: np.ndarray) -> np.ndarray:
        """The dissection's class for each label, or -1."""
        found, given = self.subject.found, self._names
        assert found
        where, distinct = pd.factorize(labels)
        names = [
            given[int(each)] if given and not isinstance(each, str) and each >= 0 else str(each)
            for each in distinct
        ]
        merged = [found.provenance.relabelled.get(name, name) for name in names]
        return pd.Index(found._traits.classes).get_indexer(pd.Index(merged))[where]

    def _samples_at(self, layout: BatchLayout, numbers: np.ndarray) -> np.ndarray:
        """`items × *positions`: the number of each sample in `acts`, or -1."""
        kept = layout.kept.reshape(len(numbers), -1)
        turns = (numbers.repeat(kept.sum(axis=1)), (kept.cumsum(axis=1) - 1)[kept])
        rows = self._keys.get_indexer(pd.MultiIndex.from_arrays(turns))
        samples = np.full(layout.kept.shape, -1)
        samples[layout.kept] = self._samples[rows]
        return samples

    def _rows(self, batch: Batch, numbers: np.ndarray) -> Rows:
        key, own = _key(batch, numbers), self.batches.as_samples(batch)
        self._layouts[key], samples, taken = self._read(own)
        for layer, (_, total) in taken.items():
            self._totals[layer] += total
        counts = pd.Series(batch.labels[answered(batch.labels, batch)]).value_counts()
        self._label_counts.update(counts.to_dict())
        self.count += 1
        layers = {layer: rows for layer, (rows, _) in taken.items()}
        return Rows(layers, samples.columns(numbers), samples.grid)

    def _read(self, batch: Batch) -> tuple[BatchLayout, Samples, dict[str, Any]]:
        samples, layouts, masks = Samples(batch), {}, {}

        def take(reader: LayerReader, found: Arranged) -> tuple[np.ndarray, torch.Tensor]:
            assert reader.layout
            layouts[reader.tap.name], masks[reader.tap.name] = reader.layout, found.mask
            rows = samples.rows(reader, found, checks=bool(self.subject.made.check_rows))
            return rows.to("cpu", copy=True).numpy(), _sum_and_count(batch, found)

        taken = self.capture.read(batch, take)
        kept = np.ones(samples.labels.size, bool) if samples.keep is None else samples.keep
        return BatchLayout(layouts, masks, kept.reshape(samples.labels.shape)), samples, taken


def _key(batch: Batch, numbers: np.ndarray) -> int:
    return fingerprint([batch.inputs, batch.labels, batch.mask, numbers])


def _live_and_means(acts: Activations, layer: str) -> tuple[np.ndarray, np.ndarray]:
    """Which units are not always 0, and their means. Values that are not finite are refused."""
    source, rows = acts.source(layer), acts.source_rows()
    live, sums = np.zeros(source.units, bool), np.zeros(source.units)
    for start in range(0, source.units, source.tile):
        units = slice(start, min(start + source.tile, source.units))
        for first, band, wanted in source.bands(units.start, units.stop, rows):
            values = band[rows[wanted] - first]
            acts.require_finite(layer, values, rows[wanted])
            live[units] |= values.any(axis=0)
            sums[units] += values.sum(axis=0, dtype=float)
    return live, sums / len(rows)


def _sum_and_count(batch: Batch, found: Arranged) -> torch.Tensor:
    values, keep = found.values.float(), torch.from_numpy(labelled(batch.labels))
    mask = None if found.mask is None else found.mask.to(values.device)
    if keep.shape != values.shape[:-1]:  # labels on another grid say nothing of its positions
        values = Mean()(values, mask) if found.grid else values
        keep = keep.reshape(len(keep), -1).any(1)
    elif mask is not None:
        keep = keep & mask.cpu()
    return torch.cat([values[keep].sum(0).cpu().double(), keep.sum()[None]])
