"""Recording under torchrun: each rank writes a part, and rank 0 joins them as one store."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch.distributed as dist

from ncd.capture.items import distributed_sampler
from ncd.capture.run import Run
from ncd.core.errors import NcdError, StoreError
from ncd.store import manifest
from ncd.store.destination import open_for_writing
from ncd.store.folders import Folder, reported
from ncd.store.reader import open_folder


def rank_of(batches: Any, distributed: bool | None) -> tuple[int, int]:
    """This process's rank and the number of ranks, or (0, 1) if it records alone."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if distributed is False or ranks == 1:
        return 0, 1
    sampler = distributed_sampler(batches)
    if sampler is None and not distributed:
        return 0, 1
    if sampler is not None and sampler.num_replicas != ranks:
        raise NcdError(f"The sampler has {sampler.num_replicas} replicas, for {ranks} ranks.")
    return dist.get_rank(), ranks


def write_part(run: Run, store: Folder, *, resume: bool, overwrite: bool) -> None:
    """Write this rank's part. Every rank returns once the whole store is finished."""
    names = [f"rank-{rank:05d}" for rank in range(run.items.ranks)]
    root = {"finished": False, "ranks": len(names), "entries": names}
    with ExitStack() as held:

        def begin() -> str:
            chosen = held.enter_context(open_for_writing(store, resume=resume, overwrite=overwrite))
            if not chosen.earlier:
                with reported("write", store):
                    manifest.write(chosen.folder, root)
            elif chosen.earlier.get("ranks") != len(names):
                raise StoreError(
                    f"Cannot resume {store}: it was recorded by {chosen.earlier.get('ranks', 1)} "
                    f"ranks, not {len(names)}. Use as many, or start again with overwrite=True."
                )
            for name in names:
                if earlier := manifest.find(folder := chosen.folder.child(name)):
                    manifest.check_resumable(folder, earlier)
            return str(chosen.folder).removeprefix(str(store))

        def end() -> None:
            parts = [manifest.read(target.child(name)) for name in names]
            ids = _check_one_recording([part for part in parts if part], target, names)
            with reported("write", store):
                manifest.write(target, root | {"finished": True, "parts": ids})
            held.close()

        target = store.sibling(_on_first_rank(begin))
        own = target.child(names[run.items.rank])
        run.write(own, manifest.read(own))
        dist.barrier()
        _on_first_rank(end)


def _check_one_recording(
    parts: list[manifest.Manifest], root: Folder, names: list[str]
) -> list[str]:
    if len(parts) != len(names):
        raise StoreError(f"Rank 0 cannot see every rank's part of {root}. Use a shared disk or S3.")
    for part in parts[1:]:
        setup = [(manifest.widths(p), [*p["columns"]], p["provenance"]) for p in (parts[0], part)]
        if setup[0][:2] != setup[1][:2] or any(
            setup[0][2][key] != setup[1][2][key] for key in ("weights", "views", "classes")
        ):
            raise StoreError("The ranks have different weights, layers, views, classes or groups.")
    items = np.concatenate([np.unique(open_folder(root.child(n)).column("item")) for n in names])
    if len({part["data"] for part in parts}) < len(parts) or len(np.unique(items)) < len(items):
        raise StoreError(
            "Several ranks recorded the same items, which would be counted twice. Give each rank "
            "its own share, with a DistributedSampler that has the same seed and epoch on all."
        )
    return [part["id"] for part in parts]


def _on_first_rank(action: Callable[[], Any]) -> Any:
    """Run `action` on rank 0, and give every rank its result or its error."""
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except NcdError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, 0)
    if isinstance(outcome[0], NcdError):
        raise outcome[0]
    return outcome[0]
