"""What each of two ranks runs. A real launcher starts it, with a folder and a list of scenarios."""

import itertools
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
)

import ncd
from ncd.capture.loading import ranks
from ncd.store import manifest, planning, writer

planning._BAND_BYTES = planning._LAYER_BYTES = 0
planning._BAND_ROWS, ranks._POLL_SECONDS = 16, 0
FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
MODEL = nn.Sequential(nn.PReLU())
STORES = (FOLDER / f"{number}.zarr" for number in itertools.count())


def dataset(stop, start=0):
    """Each sample's values are its number."""
    numbers = torch.arange(start, stop)
    return TensorDataset(numbers[:, None].repeat(1, 3).float(), numbers % 3)


def record(loader, model=MODEL, **options):
    return ncd.record(model, loader, "0", **{"store": next(STORES), "check_rows": False} | options)


def assert_items(acts, expected):
    values = acts["0"].values[:, 0].tolist()
    assert acts.column("item").tolist() == values == list(expected)
    assert acts.codes.tolist() == [value % 3 for value in values]


def refused(message, loader, **options):
    """Refused on this rank, before anything is written."""
    with pytest.raises(ncd.NcdError, match=message):
        record(loader, **{"store": FOLDER / "refused.zarr", "distributed": True} | options)
    assert not (FOLDER / "refused.zarr").exists()


def sampled(data, size=5, **options):
    return DataLoader(data, size, sampler=DistributedSampler(data, **options))


def die():
    calls = itertools.count()

    def dying(model, inputs):
        if RANK == 1 and next(calls) == 10:
            os._exit(0)  # so that the launcher does not end the other rank for us
        return model(inputs)

    with pytest.raises(ncd.NcdError, match=r"has died.*resume=True"):
        record(sampled(dataset(101)), store=FOLDER / "run.zarr", forward=dying)
    (FOLDER / "survived").touch()
    os._exit(0)


def resume():
    loader, store = sampled(dataset(101)), FOLDER / "run.zarr"
    model = nn.parallel.DistributedDataParallel(MODEL)
    for _ in range(2):
        assert_items(record(loader, model, store=store, resume=True), range(101))
    with pytest.raises(ncd.StoreError, match="overwrite=True"):
        record(loader, store=store)
    record(sampled(dataset(8)), store=(store := next(STORES)))
    assert_items(record(loader, store=store, overwrite=True, check_rows=True), range(101))


def samplers():
    from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

    data = dataset(21)
    grouped = DistributedLengthGroupedSampler(2, lengths=[i * 5 % 7 + 1 for i in range(21)])
    assert_items(record(DataLoader(data, 2, sampler=grouped)), range(21))
    whole_batches = BatchSampler(DistributedSampler(data), 4, drop_last=False)
    assert_items(record(DataLoader(data, None, sampler=whole_batches)), range(21))
    assert_items(record(sampled(dataset(1))), [0])
    alone = record(DataLoader(data, 4), store=FOLDER / f"alone-{RANK}.zarr")
    assert_items(alone, range(21))


def annotated():
    """Each pixel's value is its item's number, and its mask indexes the names by that."""
    model = nn.Sequential(nn.Identity(), nn.MaxPool2d(2))
    data = [
        {"input": torch.full((1, 4, 4), float(i)), "masks": torch.full((4, 4), i % 3)}
        for i in range(7)
    ]
    options = {"annotations": {"masks": [*"abc"]}, "view": "pixels:channels_first"}
    found = ncd.record_by_grid(model, sampled(data, 2), "*", store=next(STORES), **options)
    for acts, side in zip(found, (4, 2), strict=True):
        items = torch.arange(7).repeat_interleave(side**2)
        assert acts.provenance.grid == (side, side)
        assert acts[acts.layers[0]].values[:, 0].tolist() == items.tolist()
        assert (acts.annotations.values.toarray() == torch.eye(3)[items % 3].numpy()).all()


def shares():
    data, own = dataset(21), [range(8), range(8, 21)][RANK]
    for loader in (
        DataLoader(Subset(data, own), 4, shuffle=True),
        DataLoader(Subset(Subset(data, own), range(len(own))[::-1]), 4),
        DataLoader(Subset(Subset(dataset(21, -9), range(9, 30)), own), 4),
        DataLoader(data, 4, sampler=own),
        DataLoader(dataset(own.stop, own.start), 4, shuffle=True),
        DataLoader(Subset(data, range(21 * RANK)), 4),
        [data[RANK::2]],
    ):
        assert_items(record(loader, distributed=True), range(21))
    equally_long = DataLoader(dataset(8 * RANK + 8, 8 * RANK), 4)
    assert_items(record(equally_long, distributed=True), range(16))
    assert len(record([data[:]] * RANK, distributed=True)) == 21


def refusals():
    class Augmented(TensorDataset):
        def __getitem__(self, index):
            values, label = super().__getitem__(index)
            return values + torch.rand(3, generator=self.generator), label

    data, own_generator = dataset(21), Augmented(*dataset(21).tensors)
    augmented = Augmented(*data.tensors)
    augmented.generator, own_generator.generator = None, torch.Generator().manual_seed(RANK)
    for loader in (
        DataLoader(data, 4, shuffle=True),
        DataLoader(augmented, 4),
        DataLoader(own_generator, 4),
        DataLoader(Subset(data, range(10 * RANK, 10 * RANK + 11)), 4),
        sampled(data, seed=RANK),
        [data[:]],
    ):
        refused("counted twice", loader)
    refused("no batches", [])
    refused("name a `store`", sampled(data), store=None)
    refused("3 replicas", sampled(data, num_replicas=3))
    refused("kinds of loader", sampled(data) if RANK else [])
    refused("different weights", sampled(data), model=nn.Sequential(nn.PReLU(init=RANK)))
    refused("different check_rows", sampled(data), check_rows=bool(RANK))


def errors():
    """At each step, one rank fails. It raises its own error, and the other is told of it."""

    def fail(*_):
        raise OSError("out of luck")

    def failing_after(count):
        yield from [dataset(4 * at + 4, 4 * at)[:] for at in range(count)]
        fail()

    def expect(culprit, loader, **options):
        with pytest.raises((OSError, ncd.NcdError), match="out of luck") as caught:
            record(loader, distributed=True, **options)
        assert (f"Rank {culprit} failed" in str(caught.value)) == (culprit != RANK)

    loader = sampled(dataset(21))
    refused("torch.nn.Module", loader, model=None if RANK else MODEL)
    for culprit in (0, 1):
        guilty = culprit == RANK
        expect(culprit, loader, forward=fail if guilty else None)
        for count in (0, 3):  # the other rank would never finish
            endless = itertools.repeat(dataset(104, 100)[:])
            expect(culprit, failing_after(count) if guilty else endless)
    for culprit, module, name in (
        (0, manifest, "write"),
        (1, writer, "finish_store"),
        (0, ncd.capture.loading.parts, "_finish"),
        (1, ncd.capture.loading.parts, "open_folder"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            if culprit == RANK:
                patch.setattr(module, name, fail)
            expect(culprit, loader)


def own_group():
    """The job's group, which could be NCCL, is not used: here it is busy throughout."""
    total = torch.ones(1)
    work = None if RANK else dist.all_reduce(total, async_op=True)
    assert_items(record(sampled(dataset(8))), range(8))
    (work or dist.all_reduce(total, async_op=True)).wait()
    assert total == 2


def prepared():
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    class Stream(IterableDataset):
        def __init__(self, count, order=range):
            self.count, self.order = count, order

        def __iter__(self):
            return (dataset(self.count)[index] for index in self.order(self.count))

    def broken(count):
        yield from range(count)
        raise OSError("out of luck")

    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    model, loader = accelerator.prepare(MODEL, DataLoader(dataset(21), 4, shuffle=True))
    assert_items(record(loader, model), range(21))
    assert len(record(loader, store=None, distributed=False)) == 21
    for split, dispatch, even in itertools.product([False, True], repeat=3):
        options = {"split_batches": split, "dispatch_batches": dispatch, "even_batches": even}
        for count, loader in (
            (21, DataLoader(dataset(21), 4, shuffle=even)),
            (21, DataLoader(Stream(21), 4)),
            (1 + even, DataLoader(Stream(1 + even) if dispatch else dataset(1 + even), 4)),
        ):
            ready = prepare_data_loader(loader, accelerator.device, put_on_device=True, **options)
            assert_items(record(ready), range(count))
    shuffled = record(accelerator.prepare(DataLoader(Stream(16, torch.randperm), 4)))
    assert sorted(shuffled["0"].values[:, 0]) == list(range(16))
    store = next(STORES)
    with pytest.raises((OSError, ncd.NcdError), match="out of luck"):
        record(accelerator.prepare(DataLoader(Stream(50, broken), 4)), store=store)
    mended = accelerator.prepare(DataLoader(Stream(50), 4))
    assert_items(record(mended, store=store, resume=True), range(50))


torch.manual_seed(RANK)
if "prepared" not in sys.argv:
    dist.init_process_group("gloo")
for scenario in sys.argv[2:]:
    globals()[scenario]()
(FOLDER / f"passed-{RANK}").touch()
dist.destroy_process_group()
