"""`Stream`: a recording's rows, batch by batch, as a sink takes them."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ncd._version import __version__
from ncd.core.budget import size_text
from ncd.core.errors import NcdError, listing
from ncd.core.progress import progress_bar
from ncd.core.provenance import Provenance
from ncd.store.columns import ANNOTATIONS, OWN_COLUMNS, Columns, class_codes
from ncd.store.planning import disk_bytes, plan_store
from ncd.store.resuming import signature

logger = logging.getLogger("ncd")

NO_BATCHES = "There are no batches. If they come from a generator, it is used up: make a new one."


class Rows(NamedTuple):
    """One batch's float32 `samples × units` of each layer, and the columns of those samples.

    Arrays need only stay valid until the next batch is read. A layer that is still on its way
    from a device is any other object with a `shape`, for which `np.asarray` waits. `grid` has the
    axes of an item's positions.
    """

    layers: dict[str, Any]
    columns: Columns
    grid: tuple[int, ...] = ()


class Step(NamedTuple):
    """One batch: the fingerprint of its data, and the work that a resumed run may skip."""

    fingerprint: int
    compute: Callable[[], Rows]


class Stream:
    """Building it computes and checks the first batch, and plans the store. It writes nothing.

    Args:
        steps: At least one.
        provenance: What the source of the rows knows about them.
        length: The expected size of the whole, in multiples of the first batch; 0 if unknown.
        steady: Tells whether a batch gives the same values whenever it is computed.
        rank: This process's rank, and the number of ranks.
    """

    def __init__(
        self,
        steps: Iterator[Step],
        provenance: Provenance,
        *,
        length: float,
        steady: Callable[[], bool],
        rank: tuple[int, int] = (0, 1),
    ) -> None:
        self.first_fingerprint, compute = next(steps)
        first = compute()
        # Popped, so that the first batch's rows are freed once they are written.
        self.steps: Iterator[Step] = chain([Step(self.first_fingerprint, [first].pop)], steps)
        self.steady, self._classes = steady, provenance.classes
        self._widths = {name: values.shape[1] for name, values in first.layers.items()}
        self._columns, self._label_kind = set(first.columns), first.columns["label"].dtype.kind
        self._text: set[str] = set()
        self._with_nan: set[str] = set()
        self._groups = groups = _groups(first.columns)
        self._check(first)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        made = replace(
            provenance, created=now, ncd=__version__, groups=tuple(groups), grid=first.grid
        )
        entries = 0
        if (annotations := first.columns.get(ANNOTATIONS)) is not None:
            entries = 1 + annotations.nnz // max(annotations.shape[0], 1)
        self.plan = plan_store(self._widths, groups, {**made, "rank": list(rank)}, entries)
        self.plan["signature"] = signature(first.layers, made.weights)
        self.expected_rows = len(first.columns["label"]) * length

    @contextmanager
    def progress(self, place: object) -> Iterator[None]:
        """Show the expected size, and count the steps as they are taken."""
        needed = disk_bytes(self.plan, self.expected_rows)
        title = "Recording" + (f" about {size_text(needed)}" if needed else "")
        logger.info("%s to %s", title, place)
        with progress_bar(title, self.plan["provenance"]["batches"], "batches") as bar:
            self.steps = _counted(self.steps, bar)
            yield

    def computed(self, steps: Iterable[Step]) -> Iterator[tuple[int, Rows]]:
        """Each step's fingerprint and checked rows, as arrays that are valid until the next."""
        waiting: list[tuple[int, Rows]] = []
        for fingerprint, compute in steps:
            layers, columns, grid = rows = compute()
            self._check(rows)
            if waiting:
                yield _arrived(*waiting.pop())
            columns = {name: values.copy() for name, values in columns.items()}
            here = [name for name, values in layers.items() if isinstance(values, np.ndarray)]
            if len(here) == len(layers):
                yield fingerprint, Rows(layers, columns, grid)
            else:  # launch the next batch before waiting for this one's copies
                layers = {**layers, **{name: layers[name].copy() for name in here}}
                waiting.append((fingerprint, Rows(layers, columns, grid)))
        if waiting:
            yield _arrived(*waiting.pop())

    def _check(self, rows: Rows) -> None:
        if rows.layers.keys() != self._widths.keys():
            raise NcdError(
                f"The first batch has the layers {listing(self._widths)}, and a later one has "
                f"{listing(rows.layers)}. Give the same layers in every batch."
            )
        for name, values in rows.layers.items():
            if values.shape[1] != self._widths[name]:
                raise NcdError(
                    f"Layer {name!r} changes its number of units, from {self._widths[name]} in the "
                    f"first batch to {values.shape[1]}. Check which of its axes holds the units."
                )
        if rows.columns.keys() != self._columns:
            raise NcdError(
                f"The first batch has the groups {listing(_groups(sorted(self._columns)))}, and a "
                f"later one has {listing(_groups(rows.columns))}. Give the same in every batch."
            )
        if rows.columns["label"].dtype.kind != self._label_kind:
            raise NcdError("Some batches have integer labels and some have names. Use one kind.")
        for name in self._groups:  # joined to text, NaN would become the name "nan"
            if (kind := rows.columns[name].dtype.kind) == "U":
                self._text.add(name)
            elif kind == "f" and np.isnan(rows.columns[name]).any():
                self._with_nan.add(name)
        if mixed := self._text & self._with_nan:
            raise NcdError(f'Group {min(mixed)!r} has text and NaN. Write "" for unknown text.')
        if self._classes is not None:
            class_codes(rows.columns["label"], self._classes, indexed=True)


def batch_count(batches: Any) -> int | None:
    """The number of batches, if they know it. What cannot be iterated is refused."""
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise NcdError(f"`batches` must be a loader or a list, not {type(batches).__name__}.")
    try:
        return len(batches)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return None


def _groups(columns: Iterable[str]) -> list[str]:
    return [name for name in columns if name not in (*OWN_COLUMNS, ANNOTATIONS)]


def _counted(steps: Iterator[Step], bar: Any) -> Iterator[Step]:
    for step in steps:
        bar.update()
        yield step


def _arrived(fingerprint: int, rows: Rows) -> tuple[int, Rows]:
    layers = {name: np.asarray(values) for name, values in rows.layers.items()}
    return fingerprint, rows._replace(layers=layers)
