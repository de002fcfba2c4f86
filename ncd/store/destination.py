"""Who may write where: one writer at a time, and an old store kept until the new one is whole."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ncd.core.errors import StoreError, listing
from ncd.store import manifest
from ncd.store.folders import TRY_AGAIN, Folder, RemoteFolder, reported
from ncd.store.locks import locked
from ncd.store.manifest import PROGRESS, ROOT, Manifest

_NEW, _OLD = ".ncd-new", ".ncd-old"


@dataclass(frozen=True)
class Destination:
    """Where to write, and the earlier run that is there to be resumed, if any."""

    folder: Folder
    earlier: Manifest | None


@contextmanager
def open_for_writing(store: Folder, *, resume: bool, overwrite: bool) -> Iterator[Destination]:
    """Hold the right to write `store`. A replacement is written beside it, and moved in last."""
    if isinstance(store, RemoteFolder) and store.is_web:
        raise StoreError(f"{store} can only be read. Record to a folder, and upload that.")
    with locked(store):
        with reported("write", store, TRY_AGAIN):
            chosen = _choose(store, resume, overwrite)
        yield chosen
        if chosen.folder != store:
            with reported("replace", store, "Pass resume=True and overwrite=True to finish."):
                _move_in(store)


def _choose(store: Folder, resume: bool, overwrite: bool) -> Destination:
    is_bucket = isinstance(store, RemoteFolder) and store.is_bucket
    draft = store.sibling(_NEW)
    existing = manifest.read(store)
    drafted = None if is_bucket else manifest.find(draft)
    if drafted and drafted["finished"]:  # an earlier replacement was killed as it moved in
        _move_in(store)
        existing, drafted = drafted, None
    if resume and drafted:
        if existing and not overwrite:
            raise StoreError(
                f"An unfinished run in {draft} was to replace {store}. Pass overwrite=True with "
                f"resume=True to finish it, or delete {draft} to keep the store as it is."
            )
        return Destination(draft, drafted)
    if not existing or (resume and not (overwrite and existing["finished"])):
        return Destination(store, existing)
    if not overwrite:
        raise StoreError(
            f"{store} already holds a recording. Read it with ncd.open, or pass overwrite=True."
            if existing["finished"]
            else f"{store} holds an unfinished recording. Unless another writer is still at work, "
            "pass resume=True to finish it, or overwrite=True to start again."
        )
    if is_bucket:
        raise StoreError(
            f"Cannot replace {store}: a replacement is written beside the store, and a bucket's "
            f"root has no such place. Empty the bucket, or name a folder, as in {store}/run.zarr."
        )
    for folder in (store, draft, store.sibling(_OLD)):
        _check_only_ours(folder)
    draft.remove()
    return Destination(draft, None)


def _check_only_ours(folder: Folder) -> None:
    """Refuse to delete a folder in which the user keeps anything."""
    others = manifest.foreign_files(folder.keys())
    if not others and not str(folder).endswith((_NEW, _OLD)) and (found := manifest.read(folder)):
        unknown = folder.names().keys() - {ROOT, PROGRESS, *found["entries"]}
        others = sorted(name for name in unknown if not manifest.is_litter(name))
    if others:
        raise StoreError(
            f"{folder} holds {listing(others)}, which ncd did not write. "
            "Move that elsewhere before you overwrite the store."
        )


def _move_in(store: Folder) -> None:
    draft = store.sibling(_NEW)
    if not (manifest.find(draft) or {}).get("finished"):
        raise StoreError(f"Another writer has taken over {draft}. {store} is left as it is.")
    _check_only_ours(store)
    if isinstance(store, RemoteFolder):
        _copy_in(store)
        return
    old = store.sibling(_OLD)
    _check_only_ours(old)
    old.remove()
    with suppress(FileNotFoundError):
        store.path.rename(old.path)
    store.sibling(_NEW).path.rename(store.path)
    old.remove()


def _copy_in(store: RemoteFolder) -> None:
    """An object store cannot rename. The store reads as unfinished while its files change."""
    draft = store.sibling(_NEW)
    manifest.write(store, {"finished": False, "entries": [*store.names(), *draft.names()]})
    for name in set(store.names()) - {ROOT}:
        store.child(name).remove()
    for key in sorted(draft.keys(), key=lambda key: key == ROOT):
        store.write(key, draft.read(key))
    draft.child(ROOT).remove()
    draft.remove()
