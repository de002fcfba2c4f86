"""`record`: from a model and its batches to activations."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from ncd.capture.batches import Batch, read_batch
from ncd.capture.calling import Forward
from ncd.capture.capture import capturing
from ncd.capture.fingerprints import fingerprint
from ncd.capture.host import to_host
from ncd.capture.loading.items import NumberedBatches
from ncd.capture.loading.loaders import is_shared
from ncd.capture.loading.parts import write_part
from ncd.capture.loading.ranks import Ranks, joined_ranks
from ncd.capture.model import Runner
from ncd.core.checks import as_list
from ncd.core.errors import NcdError
from ncd.core.names import class_names
from ncd.core.provenance import Provenance
from ncd.store.activations import Activations
from ncd.store.disk_sink import write_store
from ncd.store.folders import Location, folder_at
from ncd.store.masks import AnnotationNames, MaskReader
from ncd.store.memory_sink import keep
from ncd.store.stream import NO_BATCHES, Rows, Step, Stream


def record(
    model: nn.Module,
    batches: Iterable[Any],
    layers: str | Sequence[str],
    *,
    classes: Sequence[Any] | Mapping[Any, Any] | None = None,
    groups: str | Sequence[str] = (),
    annotations: AnnotationNames | None = None,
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

    An item's rows are those that it gets when it runs alone, without padding. The model runs in
    eval mode without gradients, only as far as the last layer, and is left as it was found.

    Args:
        model: Any module: plain, compiled, or wrapped in DataParallel or DDP.
        batches: Each is `(inputs, labels)`, perhaps followed by `{group: values}` or by the
            values of `groups`; a mapping with `labels` or `label`, the keys in `groups`, and the
            model's inputs; or a graph with `y`. The labels may be None or left out, and all
            samples are then of one class, `"all"`.
        layers: A name, a glob, or a list of them. `name#1` is a module's second call,
            `name:input` its input, and `name:output.1.0` an element of a nested output.
        classes: The class names that integer labels index, as a list or as `id2label`. Without
            them, label 3 is the class named `"3"`. Negative labels mark what to leave out.
        groups: What to keep about each sample beside its label, such as `"speaker"`. A group has
            a value per item or per position. NaN and `""` are unknown.
        annotations: For a key of the batches, the names of its concepts, as in `{"masks": names}`.
            It holds `(items, *positions, concepts)` of booleans or real numbers, or integers
            `(items, *positions)` that index the names. NaN and negative integers are unknown. They
            become `acts.annotations`. With `view="pixels"`, a cell gets the share of it that each
            concept covers.
        store: A folder or an fsspec URL. Without one, the recording stays in memory if it fits in
            half of the memory budget, and otherwise goes to a temporary folder that is removed
            with the result.
        view: How positions become samples: `"mean"`, `"max"`, `"first"`, `"last"`,
            `"positions"`, `"pixels"` or a plugin. A layout can be named alone or added, as in
            `"max:channels_last"`. A dict gives a view per layer name or glob. The default is
            `"pixels"` with annotations per pixel, `"positions"` with labels, groups or annotations
            per position, and otherwise `"mean"`.
        forward: `forward(model, inputs)` replaces the plain call. It gets the unwrapped model.
        resume: Finish an interrupted run of the same model on the same batches.
        overwrite: Replace an existing store, once the new one is whole.
        check_rows: Run a few items alone and unpadded, and refuse rows that then differ. The
            provenance keeps this setting, and the report shows it.
        distributed: Whether each rank of the process group records its own share. By default,
            they do if the loader has a `DistributedSampler` or was prepared by Accelerate.
        storage_options: For the URL's file system, such as `endpoint_url`.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential()
        >>> model.fc, model.relu = torch.nn.Linear(4, 16), torch.nn.ReLU()
        >>> batches = [(torch.randn(3, 4), [0, 1, 1], {"speaker": ["ann", "ann", "bo"]})]
        >>> ncd.record(model, batches, "relu", classes=["yes", "no"])
        Activations of 3 samples in 1 layer
          relu  16 units
          2 classes: 'yes', 'no'
          1 group: 'speaker'
    """
    with ExitStack() as stack:
        # First of all, so that any error below reaches the other ranks.
        shared = is_shared(batches) if distributed is None else distributed
        ranks = stack.enter_context(joined_ranks(shared))
        runner = Runner(model, forward)
        names = None if classes is None else class_names(classes)
        if store is None and (resume or ranks.count > 1):
            raise NcdError("To resume, or to record on several ranks, name a `store`.")
        folder = None if store is None else folder_at(store, storage_options)
        stack.enter_context(runner.observing())
        masks = MaskReader(annotations, wanted := as_list(groups))
        items = read_items(runner, batches, ranks, names, wanted, masks)

        def step(batch: Batch, numbers: np.ndarray) -> Step:
            data = [batch.inputs, batch.labels, batch.groups, batch.mask]
            data += [mask.values for mask in batch.annotations.values()]
            return Step(fingerprint(data) if folder else 0, partial(rows, batch, numbers))

        def rows(batch: Batch, numbers: np.ndarray) -> Rows:
            tensors, samples = capture.rows(batch)
            layers = {name: to_host(tensors[name]) for name in capture.views}
            return Rows(layers, samples.columns(numbers), samples.grid)

        stream, rest = None, iter(items)
        if first := next(rest, None):
            # The first batch gets its fingerprint before any pass can change it in place.
            steps = chain([step(*first)], (step(*each) for each in rest))
            capture = stack.enter_context(
                capturing(runner, layers, view, first[0], classes=names, check_rows=check_rows)
            )
            made = Provenance(
                torch=str(torch.__version__),
                model=f"{type(runner.model).__module__}.{type(runner.model).__qualname__}",
                weights=runner.weights(),
                views=capture.views,
                classes=names,
                labelled=first[0].labelled,
                annotations=masks.names,
                batches=items.batches,
                check_rows=bool(check_rows),
            )
            stream = Stream(
                steps,
                made,
                length=items.total / len(first[1]) if items.total else items.batches or 0,
                steady=lambda: capture.steady,
                rank=(ranks.own, ranks.count),
            )
        if folder and ranks.count > 1:
            options = {"resume": resume, "overwrite": overwrite, "disjoint": items.disjoint}
            return write_part(stream, folder, ranks, **options)
        if stream is None:
            raise NcdError(NO_BATCHES)
        if folder is None:
            return keep(stream)
        return write_store(stream, folder, resume=resume, overwrite=overwrite)


def read_items(
    runner: Runner,
    batches: Iterable[Any],
    ranks: Ranks,
    classes: Sequence[str] | None,
    groups: Sequence[str],
    masks: MaskReader,
) -> NumberedBatches:
    """This rank's batches. Where there are `classes`, they must have labels."""

    def read(raw: Any) -> Batch:
        return read_batch(raw, groups, runner.keywords, masks, needs_labels=classes is not None)

    return NumberedBatches(batches, read, ranks)
