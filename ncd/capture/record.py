"""`record`: from a model and its batches to a store of activations."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ncd.capture.batches import Batch, read_batch
from ncd.capture.calling import Forward
from ncd.capture.capture import capturing
from ncd.capture.items import Items
from ncd.capture.model import Runner
from ncd.capture.ranks import rank_of, write_part
from ncd.capture.run import Run
from ncd.core.checks import as_list
from ncd.core.errors import NcdError
from ncd.core.names import class_names
from ncd.store.activations import Activations
from ncd.store.columns import check_group_names
from ncd.store.destination import open_for_writing
from ncd.store.folders import LocalFolder, Location, folder_at
from ncd.store.reader import open_folder


def record(
    model: nn.Module,
    batches: Iterable[Any],
    layers: str | Sequence[str],
    *,
    classes: Sequence[Any] | None = None,
    groups: str | Sequence[str] = (),
    store: Location | None = None,
    view: Any = None,
    forward: Forward | None = None,
    resume: bool = False,
    overwrite: bool = False,
    check_rows: bool = True,
    distributed: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Activations:
    """Run a model over batches, and store what some of its layers do.

    The model runs in eval mode without gradients, and is left as it was found.

    Args:
        model: Any module: plain, compiled, or wrapped in DataParallel or DDP.
        batches: Each is `(inputs, labels)`, `(inputs, labels, {group: values})`, or a mapping
            with `labels` or `label`, the keys in `groups`, and the model's keyword arguments.
        layers: A name, a glob, or a list of them. `name#1` is a module's second call,
            `name:input` its input, and `name:output.1.0` an element of a nested output.
        classes: The class names that integer labels index. Without them, label 3 is the class
            named `"3"`. Negative labels mark what to leave out.
        groups: What to keep about each sample beside its label, such as `"speaker"`.
        store: A folder or an fsspec URL. By default a temporary one, removed with the result.
        view: How positions become samples: `"mean"`, `"max"`, `"first"`, `"last"`,
            `"positions"`, `"pixels"` or a plugin. A layout can be named alone or added, as in
            `"max:channels_last"`. A dict gives a view per layer name or glob. The default is
            `"mean"` with one label per item, and `"positions"` with one per position.
        forward: `forward(model, inputs)` replaces the plain call. It gets the unwrapped model.
        resume: Finish an interrupted run of the same model on the same batches.
        overwrite: Replace an existing store, once the new one is whole.
        check_rows: Run parts of a batch again, to test that rows follow their items and that
            padding does not change them.
        distributed: Whether each rank of the process group records its own share. By default,
            they do if the loader has a `DistributedSampler`.
        storage_options: For the URL's file system, such as `endpoint_url`.
    """
    runner = Runner(model, forward)
    names = None if classes is None else class_names(classes)
    items = Items(batches, *rank_of(batches, distributed))
    if store is None and (resume or items.ranks > 1):
        raise NcdError("To resume, or to record on several ranks, name a `store`.")
    folder = None if store is None else folder_at(store, storage_options)
    with runner.observing():
        first, rest = _first_and_rest(items, as_list(groups), runner)
        with capturing(runner, layers, view, first, classes=names, check_rows=check_rows) as hooks:
            run = Run(hooks, items, first, rest, names, check_rows=check_rows)
            if folder is None:
                return _write_temporary(run)
            if items.ranks > 1:
                write_part(run, folder, resume=resume, overwrite=overwrite)
            else:
                with open_for_writing(folder, resume=resume, overwrite=overwrite) as chosen:
                    run.write(chosen.folder, chosen.earlier)
    return open_folder(folder)


def _first_and_rest(
    items: Items, groups: list[str], runner: Runner
) -> tuple[Batch, Iterator[Batch]]:
    """Read the batches that have items, with the first set apart."""
    read = (read_batch(each, groups, runner.keywords) for each in items)
    rest = (batch for batch in read if len(batch.labels))
    if (first := next(rest, None)) is None:
        raise NcdError("There are no batches. A generator can be used only once.")
    check_group_names(first.groups)
    return first, rest


class _Temporary:
    """A folder that lasts as long as this object, and that a forked worker does not delete."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="ncd-"))
        self.remove = weakref.finalize(self, self._remove, self.path, os.getpid())

    def __getstate__(self) -> dict[str, Path]:
        return {"path": self.path}

    @staticmethod
    def _remove(path: Path, owner: int) -> None:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)


def _write_temporary(run: Run) -> Activations:
    temporary = _Temporary()
    try:
        run.write(LocalFolder(temporary.path), None, resumable=False)
    except BaseException:
        temporary.remove()
        raise
    return open_folder(LocalFolder(temporary.path), owner=temporary)
