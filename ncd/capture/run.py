"""One process's pass over its batches: from the first-batch check to a finished store."""

import logging
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import numpy as np
import torch

from ncd._version import __version__
from ncd.capture.batches import Batch
from ncd.capture.courier import Courier
from ncd.capture.fingerprints import fingerprint
from ncd.capture.hooks import Hooks
from ncd.capture.items import Items
from ncd.core.budget import size_text
from ncd.core.errors import LimitError, NcdError, StoreError, listing
from ncd.core.progress import progress_bar
from ncd.core.provenance import Provenance
from ncd.store import columns
from ncd.store.folders import Folder
from ncd.store.journal import Columns, remove_progress
from ncd.store.manifest import Manifest, check_resumable, widths
from ncd.store.writer import Writer, data_checksum, disk_bytes, plan_store

logger = logging.getLogger("ncd")

_OTHER_DATA = (
    "The loader must give the same batches in the same order: no shuffling or random "
    "augmentation unless it is seeded, and the same batch size"
)


class Run:
    """Building it runs and checks the first batch. Nothing is written before `write`."""

    def __init__(
        self,
        hooks: Hooks,
        items: Items,
        first: Batch,
        rest: Iterator[Batch],
        classes: Sequence[str] | None,
        *,
        check_rows: bool,
    ) -> None:
        self.hooks, self.items, self.classes = hooks, items, classes
        self._first, self._rest = first, rest
        weights = hooks.hooks.runner.weights()  # before a pass can move any state
        self._first_rows: dict[str, torch.Tensor] = {}
        self._label_kind = first.labels.dtype.kind
        self._first_columns = self._forward(first, items.numbers(len(first.labels)), None, 0)
        self._widths = {k: v.shape[1] for k, v in self._first_rows.items()}
        model = hooks.hooks.runner.model
        provenance = Provenance(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            ncd=__version__,
            torch=str(torch.__version__),
            model=f"{type(model).__module__}.{type(model).__qualname__}",
            weights=weights,
            views=hooks.views,
            classes=None if classes is None else tuple(classes),
            groups=tuple(first.groups),
            batches=items.count(),
        )
        stored = {**provenance, "rank": [items.rank, items.ranks]}
        self.plan = plan_store(self._widths, list(first.groups), stored)
        self.plan["signature"] = [_signature(self._first_rows[name]) for name in self._widths]

    def write(self, folder: Folder, earlier: Manifest | None, *, resumable: bool = True) -> None:
        """Record to `folder`, going on from the `earlier` run there if there is one."""
        if earlier:
            check_resumable(folder, earlier)
            self._check_same_run(folder, earlier)
        if earlier and earlier["finished"]:
            marks = map(_fingerprint, chain([self._first], self._rest))
            if data_checksum(marks) != earlier["data"]:
                raise _other(folder, "data", _OTHER_DATA)
            remove_progress(folder)
            return
        if earlier:
            self._check_forgetful(folder)
        else:
            self._check_disk(folder, self.plan, 0)
        with Writer(
            folder, earlier or self.plan, resumable=resumable, resume=bool(earlier)
        ) as writer:
            needed = self._check_disk(folder, writer.plan, writer.rows)
            title = "Recording" + (f" about {size_text(needed)}" if needed else "")
            logger.info("%s to %s", title, folder)
            with progress_bar(title, self.items.count(), "batches") as bar:
                self._write_batches(writer, bar)
                writer.finish()

    def _write_batches(self, writer: Writer, bar: Any) -> None:
        courier, done, done_rows = Courier(writer), list(writer.batches), writer.rows
        index = 0
        for index, batch in enumerate(chain([self._first], self._rest)):
            mark = _fingerprint(batch) if writer.resumable else 0
            numbers = self.items.numbers(len(batch.labels)) if index else np.empty(0)
            skip = 0
            if index < len(done):
                if mark != done[index][0]:
                    raise _other(writer.folder, f"data (batch {index} differs)", _OTHER_DATA)
                skip = done_rows - (done[index - 1][1] if index else 0)
            bar.update()
            if index < len(done) and done[index][1] <= done_rows:
                continue
            if index:
                found = self._forward(batch, numbers, courier, skip)
            else:
                found = self._first_columns
                for name in self._widths:
                    courier.send(name, self._first_rows.pop(name)[skip:])
            courier.end_batch(
                index, mark, {k: v[skip:] for k, v in found.items()} if skip else found
            )
        courier.drain()
        if index + 1 < len(done):
            raise _other(writer.folder, "data (there were more batches)", _OTHER_DATA)

    def _forward(
        self, batch: Batch, numbers: np.ndarray, courier: Courier | None, skip: int
    ) -> Columns:
        """Run one batch. Without a courier it is the first, whose rows are held back."""
        if batch.groups.keys() != self._first.groups.keys():
            raise NcdError(
                f"The first batch has the groups {listing(self._first.groups)}, and a later one "
                f"has {listing(batch.groups)}."
            )
        if batch.labels.dtype.kind != self._label_kind:
            raise NcdError("Some batches have integer labels and some have names. Use one kind.")
        rows, found = self.hooks.rows(batch, numbers)
        for name, each in rows.items():
            if courier is None:
                self._first_rows[name] = each.clone()
            elif each.shape[1] != self._widths[name]:
                raise NcdError(f"The view of layer {name!r} changes its number of units.")
            else:
                courier.send(name, each[skip:])
        if self.classes is not None:
            columns.class_codes(found["label"], self.classes, indexed=True)
        return found

    def _check_disk(self, folder: Folder, plan: Manifest, rows_done: int) -> float:
        """Estimate the store's size from the first batch, and refuse it if it cannot fit."""
        items, batches = self.items.total(), self.items.count()
        times = items / len(self._first.labels) if items else batches or 0
        needed = disk_bytes(plan, len(self._first_columns["label"]) * times)
        if needed - disk_bytes(plan, rows_done) > (free := folder.free_bytes()):
            raise LimitError(
                f"This recording needs about {size_text(needed)} of disk space, and {folder} has "
                f"{size_text(free)} free. Record fewer layers or samples, or name a `store` on a "
                "larger disk."
            )
        return needed

    def _check_same_run(self, folder: Folder, earlier: Manifest) -> None:
        if "provenance" not in earlier:
            raise _other(folder, "number of ranks", "Run it as it was run before")
        then, now = earlier["provenance"], self.plan["provenance"]
        same = {
            "weights": then["weights"] == now["weights"],
            "layers": widths(earlier) == widths(self.plan),
            "views": then["views"] == now["views"],
            "classes": then["classes"] == now["classes"],
            "groups": then["groups"] == now["groups"],
            "ranks": then["rank"] == now["rank"],
        }
        for what, agrees in same.items():
            if not agrees:
                hint = " (seed torch, if loading leaves some random)" * (what == "weights")
                raise _other(folder, what, f"Pass the same {what} as before{hint}")
        if None not in (then["batches"], now["batches"]) and then["batches"] != now["batches"]:
            raise _other(folder, "data (the number of batches differs)", _OTHER_DATA)
        if not _alike(earlier["signature"], self.plan["signature"]):
            what = "data or another `forward` (the first batch gives other activations)"
            raise _other(folder, what, _OTHER_DATA)

    def _check_forgetful(self, folder: Folder) -> None:
        """Finished batches can be skipped only if they leave nothing behind in the model."""
        if not self.hooks.steady:
            raise StoreError(
                f"Cannot resume {folder}: the model gives other values each time it runs a batch, "
                "as it keeps state or is random. Start again, with overwrite=True."
            )


def _alike(first: list[list[float]], second: list[list[float]]) -> bool:
    """Whether signatures agree. Another processor rounds otherwise, so they need only be close."""
    return all(
        np.allclose(a, b, rtol=0, atol=0.01 * a[0]) for a, b in zip(first, second, strict=True)
    )


def _fingerprint(batch: Batch) -> int:
    return fingerprint((batch.inputs, batch.labels, batch.groups, batch.mask))


def _signature(rows: torch.Tensor) -> list[float]:
    """A few sums, which show whether a resumed run computes what the first one did."""
    values = np.nan_to_num(
        rows.flatten()[:65536].numpy(force=True).astype(float), posinf=0, neginf=0
    )
    weights = np.cos(np.arange(values.size))
    return [float(np.sqrt(np.sum(values**2))), float(np.sum(values * weights))]


def _other(folder: Folder, what: str, mend: str) -> StoreError:
    return StoreError(
        f"Cannot resume {folder}: it was recorded with other {what}. {mend}; or start again, "
        "with overwrite=True and without resume."
    )
