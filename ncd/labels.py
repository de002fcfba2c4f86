"""Labels per token, per frame and per pixel, as int64 arrays in which -100 drops a position."""

import math
import warnings
from collections.abc import Iterable, Sequence
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ncd.core.errors import NcdError, NcdWarning, unknown
from ncd.core.names import class_name, class_names

__all__ = ["DROP", "frame_count", "from_intervals", "from_mask", "from_word_ids"]

DROP = -100

Labels = NDArray[np.int64]


def __dir__() -> list[str]:
    return __all__


def from_word_ids(
    word_ids: Any,
    word_labels: Any,
    *,
    classes: Iterable[object] | None = None,
    subwords: Literal["first", "last", "all"] = "first",
    truncated: bool = False,
    words: Any = None,
) -> Labels:
    """Give each word's label to its tokens. Special tokens and padding are dropped.

    Args:
        word_ids: A fast tokenizer's output, or its `word_ids()`: for each token, the index of
            its word, or None. One sequence, or a batch padded to one length.
        word_labels: A label per word, or a list of them per sequence: names in `classes`, or
            integers.
        classes: The class names, in the order of the integer labels.
        subwords: Which tokens of a word carry its label.
        truncated: Whether the sequences may have been cut short, so that the labels of the lost
            words are left out. A tokenizer's output says so itself; plain word ids cannot.
        words: The words that were tokenized, shaped like `word_labels`, to check the labels
            against. A last word that the tokenizer removes whole, such as a direction mark, leaves
            no trace in its output. Without `words`, one label too many is thus only a warning,
            unless most sequences have one.

    Returns:
        Labels shaped like the tokens: `(tokens,)` or `(items, tokens)`.

    Example:
        >>> word_ids = [None, 0, 0, 1, None]  # [CLS] pen ##guins swim [SEP]
        >>> ncd.labels.from_word_ids(word_ids, ["NOUN", "VERB"], classes=["NOUN", "VERB"]).tolist()
        [-100, 0, -100, 1, -100]
    """
    if subwords not in ("first", "last", "all"):
        raise unknown("choice of subwords", subwords, ("first", "last", "all"))
    index, labels = _index_of(classes), _as_list(word_labels, "`word_labels`")
    counts = None if words is None else _word_counts(words)
    if hasattr(word_ids, "word_ids"):
        sequences, overflows, single = _tokenized(word_ids)
        if len(sequences) == 1 and not _is_batch(labels):
            labels = [labels]
    else:
        sequences = _as_list(word_ids, "`word_ids`")
        if single := not _is_batch(sequences):
            sequences, labels = [sequences], [labels]
        overflows = [[]] * len(sequences)
    if len(sequences) != len(labels):
        raise NcdError(
            f"There are {len(sequences)} sequences, but labels for {len(labels)}. "
            "Give one list of word labels per sequence."
        )
    if counts is not None and len(counts) != len(labels):
        raise NcdError(f"There are {len(labels)} sequences, but `words` for {len(counts)}.")
    rows, doubtful = [], []
    for item, (ids, lost, own) in enumerate(zip(sequences, overflows, labels, strict=True)):
        codes = _codes(_as_list(own, f"The labels of sequence {item}"), index)
        tokens = _words(ids)
        found = int(np.concatenate([tokens, _words(lost)]).max(initial=-1)) + 1
        if counts is not None and counts[item] != len(codes):
            raise NcdError(
                f"Sequence {item} has {counts[item]} `words`, but {len(codes)} labels. "
                "Give one label per word."
            )
        if found > len(codes):
            raise _mismatch(item, found, len(codes))
        if found < len(codes) and not truncated:
            if not _given_as_words(word_ids, item, default=counts is not None):
                raise _mismatch(item, found, len(codes))
            if counts is None:
                doubtful.append(item)
                if found + 1 < len(codes) or len(doubtful) > max(1, len(labels) / 2):
                    raise _mismatch(item, found, len(codes))
        rows.append(_token_labels(tokens, codes, subwords))
    if doubtful:
        warnings.warn(
            f"The last label of sequence {', '.join(map(str, doubtful))} has no token, and is left "
            "out. Either the tokenizer removed the last word, or there is a label too many and "
            "the others may be shifted. Pass `words` to have that checked.",
            NcdWarning,
            stacklevel=2,
        )
    if len({len(row) for row in rows}) > 1:
        raise NcdError("The sequences differ in length. Tokenize them with padding=True.")
    return rows[0] if single else np.stack(rows)


def from_intervals(
    intervals: Any,
    frames: int,
    *,
    stride: float,
    window: float | None = None,
    offset: float = 0.0,
    classes: Iterable[object] | None = None,
) -> Labels:
    """Give each frame the label of the interval that holds its centre. Gaps are dropped.

    Frame `i` starts at `offset + i * stride` and lasts `window` (by default `stride`), all in
    seconds. `intervals` are `(start, end, label)`, in any order; each holds its start but not
    its end. Labels are names in `classes`, or integers; None or "" marks a gap.

    Example:
        >>> phones = [(0.0, 0.04, "s"), (0.06, 0.1, "i")]
        >>> ncd.labels.from_intervals(phones, 5, stride=0.02, classes=["i", "s"]).tolist()
        [1, 1, -100, 0, 0]
    """
    window = stride if window is None else window
    _check_framing(stride, window)
    if not isinstance(frames, Integral) or frames < 0 or not math.isfinite(offset):
        raise NcdError(f"`frames` must be a count and `offset` a time, not {frames} and {offset}.")
    starts, ends, names = _spans(intervals)
    codes = _codes([DROP if name in (None, "") else name for name in names], _index_of(classes))
    labels = np.full(frames, DROP, np.int64)
    if not len(codes):
        return labels
    # Wide enough for the rounding of times, and far narrower than a frame.
    slack = stride * 1e-4
    order = np.argsort(starts, kind="stable")
    order = order[ends[order] > starts[order]]
    if (clashes := np.flatnonzero(starts[order[1:]] < ends[order[:-1]] - slack)).size:
        first, second = order[clashes[0] : clashes[0] + 2]
        raise NcdError(
            f"Intervals {first} ({starts[first]} to {ends[first]} s) and {second} "
            f"({starts[second]} to {ends[second]} s) overlap. Give each moment one label."
        )
    # A last partial frame is usually lost, and aligners round their times to 10 ms.
    covered = offset + (frames - 1) * stride + window
    if ends.max() > covered + max(2 * stride, window) + 0.01:
        raise NcdError(
            f"An interval ends at {ends.max():g} s, but the {frames} frames end at {covered:g} s. "
            "Check that times and stride are in seconds; if the clip was cut, cut its intervals."
        )
    if frames and offset + window / 2 > ends.max() + slack and stride >= 1:
        raise NcdError(
            f"The first frame's centre is at {offset + window / 2:g} s, after every interval. "
            "Give stride and window in seconds, not in samples."
        )
    centres = offset + window / 2 + stride * np.arange(frames) + slack
    for span in order:
        begin, stop = np.searchsorted(centres, (starts[span], ends[span]))
        labels[begin:stop] = codes[span]
    return labels


def frame_count(samples: float, *, stride: float, window: float) -> int:
    """Count the whole windows in a clip, as an unpadded convolution does.

    All three are in one unit, samples or seconds: for wav2vec2, `stride=320, window=400`.

    Example:
        >>> ncd.labels.frame_count(16_000, stride=320, window=400)
        49
    """
    _check_framing(stride, window)
    if not 0 <= samples < math.inf:
        raise NcdError(f"`samples` must be a clip's length, not {samples}.")
    if stride < 1 and stride != int(stride) and isinstance(samples, Integral) and samples >= 4000:
        raise NcdError(
            f"The length {samples} looks like samples, and the stride {stride} like seconds. "
            "Give all three in one unit; for seconds, pass the length as a float."
        )
    return max(0, math.floor((float(samples) - window) / stride + 1e-7) + 1)


def from_mask(mask: ArrayLike, grid: Sequence[int]) -> Labels:
    """Bring a class mask `(items, H, W[, D])` to a layer's `grid`, such as `(7, 7)`.

    Each cell takes the pixel at its centre; where that falls between pixels, the later one.
    Negative pixels are dropped.

    Example:
        >>> ncd.labels.from_mask([[[0, 0, 2, 2], [0, 0, 2, 2]]], (1, 2)).tolist()
        [[[0, 2]]]
    """
    pixels, cells = np.asarray(mask), _as_list(grid, "`grid`")
    if not cells or not all(isinstance(size, Integral) and int(size) > 0 for size in cells):
        raise NcdError(f"`grid` must be a layer's size, such as (7, 7), not {grid}.")
    if pixels.ndim != len(cells) + 1 or 0 in pixels.shape[1:]:
        raise NcdError(
            f"A mask for the grid {tuple(cells)} needs an axis of items and {len(cells)} of "
            f"pixels, but its shape is {pixels.shape}. Pass class numbers without a channel axis."
        )
    whole = pixels.dtype.kind in "biu" or (
        pixels.dtype.kind == "f" and np.isfinite(pixels).all() and not (pixels % 1).any()
    )
    if not whole:
        raise NcdError("A mask must hold whole class numbers. Do not rescale or interpolate it.")
    centres = [
        (2 * np.arange(size) + 1) * length // (2 * size)
        for length, size in zip(pixels.shape[1:], cells, strict=True)
    ]
    labels = pixels[np.ix_(np.arange(len(pixels)), *centres)].astype(np.int64)
    return np.where(labels < 0, DROP, labels)


def _as_list(values: Any, what: str) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | dict | set) or not isinstance(values, Iterable):
        raise NcdError(f"{what} must be a list, not {repr(values)[:60]}.")
    return list(values)


def _is_batch(values: list[Any]) -> bool:
    return bool(values) and (isinstance(values[0], list | tuple) or np.ndim(values[0]) > 0)


def _index_of(classes: Iterable[object] | None) -> dict[str, int] | None:
    return None if classes is None else {name: i for i, name in enumerate(class_names(classes))}


def _codes(labels: list[Any], index: dict[str, int] | None) -> Labels:
    return np.array([_code(label, index) for label in labels], np.int64)


def _code(label: Any, index: dict[str, int] | None) -> int:
    label = label.item() if getattr(label, "ndim", None) == 0 else label
    if isinstance(label, str | bytes):
        if index is None:
            raise NcdError(f"The label {label!r} is a name. Pass `classes`, the list of all names.")
        if (name := class_name(label)) not in index:
            raise unknown("class", name, index)
        return index[name]
    if not isinstance(label, int | float) or not float(label).is_integer():
        raise NcdError(f"The label {label!r} is neither a class name nor an integer.")
    if index is not None and label >= len(index):
        raise NcdError(f"The label {label} is past the {len(index)} `classes`, which count from 0.")
    return DROP if label < 0 else int(label)


def _tokenized(batch: Any) -> tuple[list[Any], list[list[Any]], bool]:
    """Return each sequence's word ids, those that truncation cut off, and whether it is alone."""
    if not (encodings := getattr(batch, "encodings", None)):
        raise NcdError("Word ids need the unchanged output of a fast tokenizer (use_fast=True).")
    if any(getattr(each, "n_sequences", 1) > 1 for each in encodings):
        raise NcdError(
            "These are pairs of texts, whose word ids each count from 0. "
            "Pass word ids yourself, with None for the text that has no labels."
        )
    lost = [
        [word for part in getattr(each, "overflowing", ()) for word in part.word_ids]
        for each in encodings
    ]
    single = not _is_batch(list(batch["input_ids"]))
    return [batch.word_ids(item) for item in range(len(encodings))], lost, single


def _words(ids: Any) -> Labels:
    words = [-1 if word is None else word for word in _as_list(ids, "A sequence's word ids")]
    if not all(isinstance(word, Integral) for word in words):
        raise NcdError("Word ids must be integers or None, as a tokenizer's word_ids() gives.")
    return np.array(words, np.int64)


def _word_counts(words: Any) -> list[int]:
    listed = _as_list(words, "`words`")
    return [len(each) for each in listed] if _is_batch(listed) else [len(listed)]


def _given_as_words(batch: Any, item: int, *, default: bool) -> bool:
    """Whether a tokenizer was given words, whose offsets each count from 0, and not a text."""
    if not hasattr(batch, "word_ids"):
        return default
    encoding = batch.encodings[item]
    tokens = zip(encoding.word_ids, encoding.offsets, strict=True)
    spans = [(word, *span) for word, span in tokens if word is not None]
    restarts = [start < end for (a, _, end), (b, start, _) in pairwise(spans) if a != b]
    return any(restarts) or not restarts


def _mismatch(item: int, words: int, labels: int) -> NcdError:
    lost = (
        " If it was cut short, pass truncated=True; if the tokenizer removes its last words, "
        "pass `words`."
    )
    return NcdError(
        f"Sequence {item} has {words} words, but {labels} labels. Tokenize the labelled "
        f"words with is_split_into_words=True.{lost if words < labels else ''}"
    )


def _token_labels(tokens: Labels, codes: Labels, subwords: str) -> Labels:
    places = np.flatnonzero(tokens >= 0)
    words = tokens[places]
    if (np.diff(words) < 0).any():
        raise NcdError(
            "The word ids go backwards, as for a pair of texts. "
            "Put None for the text that has no labels."
        )
    keep = np.ones(len(words), bool)
    if subwords == "first":
        keep[1:] = words[1:] != words[:-1]
    elif subwords == "last":
        keep[:-1] = words[1:] != words[:-1]
    labels = np.full(len(tokens), DROP, np.int64)
    labels[places[keep]] = codes[words[keep]]
    return labels


def _check_framing(stride: float, window: float) -> None:
    if not all(isinstance(size, Real) and 0 < size < math.inf for size in (stride, window)):
        raise NcdError(f"`stride` and `window` must be above 0, not {stride!r} and {window!r}.")


def _spans(intervals: Any) -> tuple[NDArray[np.float64], NDArray[np.float64], list[Any]]:
    if hasattr(intervals, "itertuples"):
        intervals = intervals.itertuples(index=False)
    starts, ends, labels = [], [], []
    for number, interval in enumerate(_as_list(intervals, "`intervals`")):
        try:
            start, end, label = interval
            start, end = float(start), float(end)
        except (TypeError, ValueError):
            raise NcdError(f"Interval {number} is not (start, end, label): {interval!r}.") from None
        if not -math.inf < start <= end < math.inf:
            raise NcdError(f"Interval {number} runs from {start} to {end} s. Correct its times.")
        starts.append(start)
        ends.append(end)
        labels.append(label)
    return np.array(starts), np.array(ends), labels
