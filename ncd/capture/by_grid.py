"""`record_by_grid`: a recording for each grid among some layers."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

from ncd.capture.capture import capturing
from ncd.capture.loading.loaders import is_shared
from ncd.capture.loading.parts import shared_destination
from ncd.capture.loading.ranks import Ranks, joined_ranks
from ncd.capture.model import Runner
from ncd.capture.record import read_items, record
from ncd.capture.taps import views_of
from ncd.core import budget
from ncd.core.checks import as_list
from ncd.core.errors import NcdError, StoreError
from ncd.core.names import class_names, grid_name
from ncd.store import manifest
from ncd.store.activations import Activations, Recordings
from ncd.store.folders import Folder, folder_at, reported
from ncd.store.masks import MaskReader
from ncd.store.reader import open_by_grid
from ncd.store.stream import NO_BATCHES


def record_by_grid(
    model: nn.Module, batches: Iterable[Any], layers: str | Sequence[str], **options: Any
) -> list[Activations]:
    """Record layers whose grids differ, such as the stages of a ResNet.

    The layers of a recording share their samples, so each grid gets a recording of its own, and a
    pass over the batches that stops at its last layer. The first batch says which layers share one.

    Args:
        model: As for `ncd.record`.
        batches: A loader or a list, which can be read several times.
        layers: A name, a glob, or a list of them.
        **options: Those of `ncd.record`. A `store` gets a folder for each grid, named as in
            `14x20`, or `items` if the samples are whole items. `ncd.open_by_grid` opens them all.

    Returns:
        A recording per grid, in the order of the layers.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(1, 3, 1), torch.nn.MaxPool2d(2))
        >>> ncd.record_by_grid(model, [torch.rand(2, 1, 4, 4)], "*", view="positions")
        [0] Activations of 32 samples in 1 layer, on a grid of 4x4 positions
          0  3 units
        [1] Activations of 8 samples in 1 layer, on a grid of 2x2 positions
          1  3 units
    """
    inspect.signature(record).bind(model, batches, layers, **options)
    with ExitStack() as stack:
        shared = options.get("distributed")
        ranks = stack.enter_context(joined_ranks(is_shared(batches) if shared is None else shared))
        if isinstance(batches, Iterator):
            raise NcdError(
                "Each grid takes a pass over the batches, and a generator can be used only once. "
                "Pass a loader or a list."
            )
        # The ranks' first batches may have other sizes.
        found = ranks.exchange(_layers_by_grid(model, batches, layers, options, ranks))
        if not (grids := next(filter(None, found), None)):
            raise NcdError(NO_BATCHES)

        def recorded(own: list[str], **changes: Any) -> Activations:
            view = views_of(options.get("view"), own)
            return record(model, batches, own, **(options | changes | {"view": view}))

        if (store := options.get("store")) is None:
            # Together, they may hold no more memory than one recording does.
            with budget.memory_budget(max(budget.budget() // len(grids), budget.SMALLEST)):
                return Recordings(map(recorded, grids.values()))
        folder = folder_at(store, options.get("storage_options"))
        root = {"finished": False, "grids": grids, "entries": list(grids)}
        modes = {name: options.get(name, False) for name in ("resume", "overwrite")}
        with shared_destination(folder, ranks, root, _check_same_grids, **modes) as target:
            for name, own in grids.items():
                recorded(own, store=str(target.child(name)), resume=True, overwrite=False)
            if ranks.own == 0:
                with reported("write", target):
                    manifest.write(target, root | {"finished": True})
        return open_by_grid(store, storage_options=options.get("storage_options"))


def _layers_by_grid(
    model: nn.Module,
    batches: Iterable[Any],
    layers: str | Sequence[str],
    options: Mapping[str, Any],
    ranks: Ranks,
) -> dict[str, list[str]]:
    """The layers of each grid on the first batch, by the name of its folder."""
    runner, classes = Runner(model, options.get("forward")), options.get("classes")
    names = None if classes is None else class_names(classes)
    view, checks = options.get("view"), options.get("check_rows", True)
    groups = as_list(options.get("groups", ()))
    masks = MaskReader(options.get("annotations"), groups)
    found: dict[str, list[str]] = {}
    with runner.observing():
        if first := next(iter(read_items(runner, batches, ranks, names, groups, masks)), None):
            with capturing(runner, layers, view, first[0], classes=names, check_rows=checks) as run:
                for layer, grid in run.grids(first[0]).items():
                    found.setdefault(grid_name(grid), []).append(layer)
    return found


def _check_same_grids(folder: Folder, earlier: manifest.Manifest, root: manifest.Manifest) -> None:
    if earlier.get("grids") != root["grids"]:
        then = "other layers or grids" if "grids" in earlier else "ncd.record"
        raise StoreError(
            f"Cannot resume {folder}: it was recorded with {then}. Run it "
            "as it was run before; or start again, with overwrite=True and without resume."
        )
