"""Records in forked children, kills each at a random moment, and checks what is left."""

import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn

import ncd
from ncd.store import planning, writer

planning._BAND_BYTES = planning._LAYER_BYTES = 0
planning._BAND_ROWS, writer._CHECKPOINT_SECONDS = 64, 0.002
torch.set_num_threads(1)
MODEL = nn.Sequential(nn.Identity(), nn.ReLU())
LABELS = torch.arange(1500) % 7


def values(version):
    return torch.arange(1500 * 70).reshape(1500, 70).float() * (-1) ** version + version


def record(path, version, **options):
    tags = [{"tags": each} for each in ((LABELS + version) % 3).split(11)]
    batches = list(zip(values(version).split(11), LABELS.split(11), tags, strict=True))
    return ncd.record(MODEL, batches, "*", annotations={"tags": [*"abc"]}, store=path, **options)


def holds(acts, version):
    expected = [values(version), values(version).relu()]
    same = np.array_equal([acts["0"], acts["1"]], expected)
    same &= np.array_equal(acts.annotations.values.toarray(), np.eye(3)[(LABELS + version) % 3])
    return same and acts.codes.tolist() == LABELS.tolist()


def run_child(delay, *args, **options):
    child = os.fork()
    if not child:
        status = 1
        try:
            record(*args, **options)
            status = 0
        finally:
            os._exit(status)
    if delay is not None:
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def main(folder, kills):
    record(folder / "warm", 0)
    started = time.monotonic()
    run_child(None, folder / "timed", 0)
    duration, draw, outcomes = time.monotonic() - started, random.Random(0), Counter()
    for attempt in range(20 * kills):
        path, replacing = folder / f"run{attempt}", attempt % 2 == 1
        if replacing:
            record(path, 0)
        # Resumed runs are killed too.
        for resume in (False, True):
            if not run_child(
                draw.uniform(0, duration), path, 1, overwrite=replacing, resume=resume
            ):
                break
            try:
                acts = ncd.open(path)
                assert holds(acts, 1) or (replacing and holds(acts, 0))
                outcomes["opened whole"] += 1
            except ncd.StoreError as error:
                # Only between its two renames does a replacement leave nothing to open.
                assert not (replacing and path.exists())
                if "resume=True" not in str(error):
                    raise
                outcomes["refused"] += 1
        assert holds(record(path, 1, overwrite=replacing, resume=True), 1)
        if outcomes.total() >= kills and outcomes["refused"]:
            print(dict(outcomes))
            return
    raise AssertionError(f"too few kills landed: {outcomes}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
