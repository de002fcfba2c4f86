"""One rank of a two-rank recording. The test starts both."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ncd
from ncd.store import writer

writer._BAND_BYTES = writer._LAYER_BYTES = 0
writer._BAND_ROWS = 16
folder, rank, step = sys.argv[1], int(sys.argv[2]), sys.argv[3]
dist.init_process_group("gloo", f"file://{folder}/{step}.group", timedelta(seconds=60), 2, rank)
data = TensorDataset(torch.arange(101.0)[:, None].repeat(1, 3), torch.arange(101) % 3)
loader = DataLoader(data, 5, sampler=DistributedSampler(data))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.PReLU()))
calls = iter(range(10))


def dying(model, inputs):
    if rank == 1 and next(calls, None) is None:
        os._exit(9)
    return model(inputs)


def refusal(*args, **options):
    try:
        ncd.record(*args, **options)
    except ncd.NcdError as error:
        return str(error)
    return ""


if step == "die":
    ncd.record(model, loader, "0", store=f"{folder}/run.zarr", forward=dying)
else:
    assert len(ncd.record(model, loader, "0", store=f"{folder}/run.zarr", resume=True)) == 101
    assert "overwrite=True" in refusal(model, loader, "0", store=f"{folder}/run.zarr")
    assert "name a `store`" in refusal(model, loader, "0")
    own, options = [data[rank::2]], {"store": f"{folder}/own.zarr", "distributed": True}
    assert "counted twice" in refusal(model, [data[:]], "0", **options)
    acts = ncd.record(model, own, "0", overwrite=True, **options)
    assert acts["0"].values[:, 0].tolist() == list(range(101))
dist.destroy_process_group()
