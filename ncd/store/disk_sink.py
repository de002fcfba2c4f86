"""The sink that writes a stream to a store, or resumes one."""

from collections.abc import Iterable
from itertools import chain

from ncd.core.errors import StoreError
from ncd.store.activations import Activations
from ncd.store.destination import open_for_writing
from ncd.store.folders import Folder
from ncd.store.journal import remove_progress
from ncd.store.manifest import Manifest, check_resumable
from ncd.store.planning import check_disk
from ncd.store.reader import open_folder
from ncd.store.resuming import check_same_run, other_data
from ncd.store.stream import Rows, Step, Stream
from ncd.store.writer import Writer, data_checksum


def write_store(stream: Stream, store: Folder, *, resume: bool, overwrite: bool) -> Activations:
    """Write a whole store, and open it."""
    with open_for_writing(store, resume=resume, overwrite=overwrite) as chosen:
        write_folder(stream, chosen.folder, chosen.earlier)
    return open_folder(store)


def write_folder(stream: Stream, folder: Folder, earlier: Manifest | None) -> None:
    """Write to a folder that is ours to write, going on from the `earlier` run there if any."""
    if earlier:
        check_resumable(folder, earlier)
        check_same_run(folder, earlier, stream.plan)
        if earlier["finished"]:
            if data_checksum(step.fingerprint for step in stream.steps) != earlier["data"]:
                raise other_data(folder)
            remove_progress(folder)
            return
        if not stream.steady():  # skipped batches would leave it in another state
            raise StoreError(
                f"Cannot resume {folder}: the model gives other values each time it runs a batch, "
                "as it keeps state or is random. Start again, with overwrite=True."
            )
    else:
        check_disk(folder, stream.plan, stream.expected_rows)
    with (
        Writer(folder, earlier or stream.plan, resumable=True, resume=bool(earlier)) as writer,
        stream.progress(folder),
    ):
        if earlier:
            check_disk(folder, earlier, stream.expected_rows, writer.rows)
        half_written = _skip_finished(stream, writer)
        write_rows(writer, stream.computed(chain(half_written, stream.steps)))


def write_rows(writer: Writer, batches: Iterable[tuple[int, Rows]]) -> None:
    """Write the batches that follow those which the writer has in full, and finish the store."""
    ends = [0, *(end for _, end in writer.batches if end <= writer.rows)]
    written = writer.rows - ends[-1]
    for index, (fingerprint, (layers, columns, grid)) in enumerate(batches, len(ends) - 1):
        writer.note_grid(grid)
        if written:
            layers = {name: values[written:] for name, values in layers.items()}
            columns, written = {name: values[written:] for name, values in columns.items()}, 0
        for name, values in layers.items():
            writer.add(name, values)
        writer.end_batch(index, fingerprint, columns)
    writer.finish()


def _skip_finished(stream: Stream, writer: Writer) -> list[Step]:
    """Pass over the earlier run's batches. Return the last, if only some of its rows are stored."""
    for index, (fingerprint, end) in enumerate(writer.batches):
        if (step := next(stream.steps, None)) is None:
            raise other_data(writer.folder, " (there were more batches)")
        if step.fingerprint != fingerprint:
            raise other_data(writer.folder, f" (batch {index} differs)")
        if end > writer.rows:
            return [step]
    return []
