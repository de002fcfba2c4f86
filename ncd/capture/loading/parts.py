"""Recording on several ranks: each writes a part, and rank 0 joins the parts as one store."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from ncd.capture.loading.ranks import Ranks
from ncd.capture.loading.shares import SAME_ITEMS
from ncd.core.errors import NcdError, StoreError
from ncd.store import manifest
from ncd.store.activations import Activations
from ncd.store.destination import open_for_writing
from ncd.store.disk_sink import write_folder
from ncd.store.folders import Folder, reported
from ncd.store.manifest import Manifest
from ncd.store.reader import open_folder
from ncd.store.resuming import other_data, setup
from ncd.store.stream import NO_BATCHES, Stream


def write_part(
    stream: Stream | None,
    store: Folder,
    ranks: Ranks,
    *,
    resume: bool,
    overwrite: bool,
    disjoint: bool,
) -> Activations:
    """Write this rank's part, if it has any batch, and open the store once it is whole.

    `disjoint` says that the ranks are already known to have different items.
    """
    names = [_name(rank) for rank in _working_ranks(stream, ranks, disjoint)]
    root = {"finished": False, "ranks": ranks.count, "entries": names}
    with shared_destination(
        store, ranks, root, _check_same_ranks, resume=resume, overwrite=overwrite
    ) as target:
        if stream:
            own = target.child(_name(ranks.own))
            write_folder(stream, own, manifest.read(own))
        ranks.exchange()
        if ranks.own == 0:
            _finish(target, root)
    return open_folder(store)


@contextmanager
def shared_destination(
    store: Folder,
    ranks: Ranks,
    root: Manifest,
    check_earlier: Callable[[Folder, Manifest, Manifest], None],
    *,
    resume: bool,
    overwrite: bool,
) -> Iterator[Folder]:
    """The folder that all ranks write in. Rank 0 holds the lock, and writes the `root` manifest.

    If a run is resumed, `check_earlier(folder, earlier, root)` may refuse it instead.
    """
    with ExitStack() as held:
        suffix = None
        if ranks.own == 0:
            chosen = held.enter_context(open_for_writing(store, resume=resume, overwrite=overwrite))
            if chosen.earlier:
                check_earlier(chosen.folder, chosen.earlier, root)
            else:
                with reported("write", chosen.folder):
                    manifest.write(chosen.folder, root)
            suffix = str(chosen.folder).removeprefix(str(store))
        yield store.sibling(ranks.exchange(suffix)[0])
    ranks.exchange()


def _name(rank: int) -> str:
    return f"rank-{rank:05d}"


def _working_ranks(stream: Stream | None, ranks: Ranks, disjoint: bool) -> list[int]:
    """The ranks that have batches. They must agree on what they record."""
    told = ranks.exchange(stream and (setup(stream.plan), stream.first_fingerprint))
    working = {rank: each for rank, each in enumerate(told) if each}
    if not working:
        raise NcdError(NO_BATCHES)
    setups, fingerprints = zip(*working.values(), strict=True)
    for what, value in setups[0].items():
        if any(other[what] != value for other in setups):
            raise StoreError(f"The ranks have different {what}. Give all of them the same.")
    if not disjoint and len(set(fingerprints)) < len(fingerprints):
        raise StoreError(SAME_ITEMS)
    return list(working)


def _check_same_ranks(folder: Folder, earlier: Manifest, root: Manifest) -> None:
    if earlier.get("ranks") != root["ranks"]:
        raise StoreError(
            f"Cannot resume {folder}: it was recorded by {earlier.get('ranks', 1)} ranks, not "
            f"{root['ranks']}. Use as many, or start again with overwrite=True."
        )
    if earlier["entries"] != root["entries"]:
        raise other_data(folder, " (other ranks had batches)")
    for name in root["entries"]:
        if part := manifest.find(folder.child(name)):
            manifest.check_resumable(folder.child(name), part)


def _finish(folder: Folder, root: Manifest) -> None:
    children = [folder.child(name) for name in root["entries"]]
    parts = [part for child in children if (part := manifest.read(child))]
    if len(parts) < len(children):
        raise StoreError(
            f"Rank 0 cannot see every rank's part of {folder}. Use a shared disk or S3."
        )
    # What the checks before the work cannot see, such as the numbers in a resumed part.
    items = np.concatenate([np.unique(open_folder(child).column("item")) for child in children])
    if len({part["data"] for part in parts}) < len(parts) or len(np.unique(items)) < len(items):
        raise StoreError(SAME_ITEMS)
    with reported("write", folder):
        manifest.write(folder, root | {"finished": True, "parts": [part["id"] for part in parts]})
