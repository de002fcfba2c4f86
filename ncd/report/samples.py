"""Detectors' top samples: which they are, what they show, and where in them a neuron fires."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ncd.analysis.dissection import Dissection
from ncd.analysis.top import top_samples
from ncd.plot.selection import cutoff_of, is_annotated
from ncd.plot.values import ConceptValues
from ncd.reduce.block import span_of
from ncd.report.content import Show, content_of
from ncd.store.sources import read_cells

PER_NEURON = 8
MOST_SHOWN = 4000
MOST_SHOWN_BYTES = 3_000_000
# Sound is large, and costs the browser nothing until it is played, so it gets more room.
_AUDIO_ROOM = 5
_MAPPED_PIXELS = 128
_NEURONS_AT_ONCE = 16


class _Map(NamedTuple):
    """A top sample's `entry`, to which a neuron's activations on some `positions` will be added."""

    entry: list[Any]
    item: Any
    positions: range


class TopSamples:
    """Gathers the top samples of some detectors. The first are shown, as long as there is room.

    Args:
        table: The detectors, by priority, with each concept's place in the page as `place`.
    """

    def __init__(
        self, found: Dissection, table: pd.DataFrame, on: ConceptValues, show: Show | None
    ) -> None:
        self._found, self._table, self._on, self._show = found, table, on, show
        acts, grid = on.acts, on.acts.provenance.grid or ()
        self._grid = grid if len(grid) == 2 else None
        self._items, self._positions = acts.column("item"), acts.column("position")
        self._tops: dict[tuple[str, int], list[tuple[float, int, Any]]] = {}
        for known, layer, own in _by_known_samples(found, table.drop_duplicates("neuron"), on):
            some, apart = acts.select(known), bool(self._grid)
            top = top_samples(some, layer, own["unit"].tolist(), PER_NEURON, one_per_item=apart)
            top["sample"] = np.flatnonzero(known)[top["sample"]]
            columns = (top[name].tolist() for name in ("unit", "activation", "sample", "item"))
            for unit, value, sample, item in zip(*columns, strict=True):
                self._tops.setdefault((str(layer), unit), []).append((value, sample, item))
        items = {item for top in self._tops.values() for *_, item in top}
        samples = np.flatnonzero(pd.Index(self._items).isin(items))
        runs = pd.Series(samples).groupby(self._items[samples]).indices
        self._samples_of = {item: samples[run] for item, run in runs.items()}
        self._whole = self._shows_whole_images()
        self._contents: list[dict[str, Any]] = []
        self._places: dict[tuple[Any, ...], int] = {}
        self._size = 0.0

    def data(self) -> dict[str, Any]:
        """What the page's script reads.

        Returns:
            `neurons`, each a list of `[place in samples, activation]` with any map; `samples`,
            each with its `label`, `item` and `position`, the `values` of concepts that are not 0,
            and its place in `contents`, which has what `show` gave, and any `masks` of concepts;
            the `grid` of maps and masks; and how many neurons have all their samples `shown`.
        """
        places: dict[int, int] = {}
        samples: list[dict[str, Any]] = []
        maps: dict[tuple[str, int], list[_Map]] = {}
        listed, shown = [], 0
        concepts: dict[tuple[str, int], dict[str, int]] = {}
        for layer, unit, name, place in self._table[["layer", "unit", "concept", "place"]].values:
            concepts.setdefault((layer, unit), {})[name] = place
        for neuron, own in concepts.items():
            room = len(self._contents) < MOST_SHOWN and self._size < MOST_SHOWN_BYTES
            entries: list[list[Any]] = []
            for value, sample, item in self._tops[neuron]:
                if sample not in places:
                    places[sample] = len(samples)
                    samples.append(self._describe(sample, item))
                entries.append([places[sample], float(f"{value:.3g}")])
                if (
                    self._show
                    and room
                    and (span := self._add_content(samples[places[sample]], item))
                ):
                    maps.setdefault(neuron, []).append(_Map(entries[-1], item, span))
                    self._size += len(span)
            tops = [samples[place] for place, _ in entries]
            if is_annotated(self._found):
                self._add_values(tops, [sample for _, sample, _ in self._tops[neuron]], own)
            if self._whole and room:
                self._add_masks([item for *_, item in self._tops[neuron]], own)
            listed.append(entries)
            shown += room
        self._add_maps(maps)
        return {
            "neurons": listed,
            "samples": samples,
            "contents": self._contents,
            "grid": self._grid,
            "cut": cutoff_of(self._found, *next(iter(concepts))) is not None,
            "shown": shown,
        }

    def _shows_whole_images(self) -> bool:
        """Whether maps can lie over the images. They would mislead over a crop around the cell."""
        item, samples = max(self._samples_of.items(), key=lambda each: len(each[1]))
        if not (self._grid and self._show and len(samples) > 1):
            return False
        some = self._positions[samples[[0, len(samples) // 3, -1]]].tolist()
        first, *others = (content_of(self._show, item, position) for position in some)
        return "image" in first and all(each == first for each in others)

    def _describe(self, sample: int, item: Any) -> dict[str, Any]:
        acts = self._on.acts
        described = {"item": str(item), "position": int(self._positions[sample])}
        if acts.provenance.labelled:
            described["label"] = acts.classes[acts.codes[sample]]
        return described

    def _add_content(self, sample: dict[str, Any], item: Any) -> range | None:
        """Call `show`, once per sample or whole image. Returns the positions that a map covers."""
        assert self._show is not None
        position = sample["position"]
        key = (item,) if self._whole else (item, position)
        if key not in self._places:
            self._places[key] = len(self._contents)
            content = content_of(self._show, item, position, *[_MAPPED_PIXELS] * self._whole)
            self._contents.append(content)
            self._size += len(json.dumps(content)) / (_AUDIO_ROOM if "audio" in content else 1)
        sample["content"] = self._places[key]
        content = self._contents[sample["content"]]
        if "tokens" in content and position >= 0:
            return range(content["first"], content["first"] + len(content["tokens"]))
        return self._cells if "image" in content and self._whole else None

    @property
    def _cells(self) -> range:
        return range(math.prod(self._grid or ()))

    def _add_values(
        self, tops: list[dict[str, Any]], samples: list[int], concepts: dict[str, int]
    ) -> None:
        values = self._on.of(list(concepts), np.array(samples))
        for top, own in zip(tops, values.T.tolist(), strict=True):
            top.setdefault("values", {}).update(
                (place, float(f"{value:.7g}") if value == value else None)
                for place, value in zip(concepts.values(), own, strict=True)
                if value
            )

    def _add_masks(self, items: list[Any], concepts: dict[str, int]) -> None:
        for item in items:
            masks = self._contents[self._places[item,]].setdefault("masks", {})
            new = [k for k in concepts if concepts[k] not in masks and self._on.kinds[k] != "real"]
            samples = self._samples_of[item]
            for name, values in zip(new, self._on.of(new, samples) if new else (), strict=True):
                masks[concepts[name]] = _digits(values, self._positions[samples], self._cells)
                self._size += len(self._cells)

    def _add_maps(self, maps: dict[tuple[str, int], list[_Map]]) -> None:
        """Read a few neighbouring neurons at a time, on the items that they show."""
        found, acts = self._found, self._on.acts
        for layer in found.layers:
            every = sorted(unit for name, unit in maps if name == layer)
            for start in range(0, len(every), _NEURONS_AT_ONCE):
                units = every[start : start + _NEURONS_AT_ONCE]
                items = {each.item for unit in units for each in maps[layer, unit]}
                read = np.sort(np.concatenate([self._samples_of[item] for item in items]))
                raw = read_cells(acts.source(layer), acts.source_rows(read), np.array(units))
                for unit, column in zip(units, raw.T, strict=True):
                    own = [self._samples_of[each.item] for each in maps[layer, unit]]
                    values = [column[np.searchsorted(read, samples)] for samples in own]
                    levels = _levels(values, cutoff_of(found, layer, unit))
                    for each, samples, level in zip(maps[layer, unit], own, levels, strict=True):
                        each.entry.append(_digits(level, self._positions[samples], each.positions))


def _by_known_samples(
    found: Dissection, neurons: pd.DataFrame, on: ConceptValues
) -> Iterator[tuple[np.ndarray, str, pd.DataFrame]]:
    """Neurons of one layer, with a mask of the samples on which their annotation is known."""
    names, everyone = pd.Series("", neurons.index), np.ones(len(on.acts), bool)
    if is_annotated(found):
        counts = found.profile["concept_known"].to_series()[neurons["concept"]].to_numpy()
        names = neurons["concept"].where(counts < found.profile["counts"].item(), "")
    for name, rows in neurons.groupby(names):
        known = ~np.isnan(on.of([str(name)], np.flatnonzero(everyone))[0]) if name else everyone
        for layer, own in rows.groupby("layer"):
            yield (known if known.any() else everyone), str(layer), own


def _levels(values: list[np.ndarray], cutoff: float | None) -> list[np.ndarray]:
    """Whether activations pass the cutoff; or else from 0 at their median to 1 at their highest."""
    if cutoff is not None:
        return [each.astype(float) > cutoff for each in values]
    low, high = np.quantile(np.concatenate(values), [0.5, 1], keepdims=True)
    return [(each - low) / span_of(low, high) for each in values]


def _digits(values: np.ndarray, positions: np.ndarray, span: range) -> str:
    """A character per position: "0" to "9" for values from 0 to 1, or "." if there is none."""
    codes = np.full(len(span), ord("."), np.uint8)
    known = (positions >= span.start) & (positions < span.stop) & (values == values)
    codes[positions[known] - span.start] = ord("0") + np.rint(9 * values[known].clip(0, 1))
    return codes.tobytes().decode()
