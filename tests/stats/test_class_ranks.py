"""Resamples that share a sort get the AUROC that counting every pair gives."""

import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import ncd
from ncd.core.threads import thread_pool
from ncd.reduce.midranks import sorted_units
from ncd.reduce.subsets import WeightedRows
from ncd.stats.class_ranks import ClassRanks
from ncd.stats.kernels import TIE

NAN = np.nan
TABLE = np.array([[1, 0, 1, 0], [0, 0, 1, 1], [1, NAN, 0, NAN], [NAN, 1, 0, 0]]).T
TABLE = np.c_[TABLE, [NAN, 0, NAN, 1], [NAN] * 4]
CASES = st.integers(0, 99), st.integers(1, 90), st.sampled_from("fd")


def awkward(random, size, dtype):
    kinds = [-np.pi, -1e-40, -0.0, 0.0, 1e-40, 1, 1 + 1e-12, 3e30]
    normal = random.normal(size=size)
    columns = random.choice(kinds, size), normal, normal.clip(0), normal.round(), 0 * normal + 7
    values = np.column_stack(columns).astype(dtype)
    return values, ncd.Block.of(values, np.arange(size), size)


def ranked(table, rows, labels, times, counts):
    every = np.arange(len(rows), dtype=np.int32)
    weighted = WeightedRows(rows, np.array([0, len(rows)]), 0 * every, every, times)
    return ClassRanks(table, weighted, labels, counts)


def dominance(values, labels):
    signs = np.sign(values.T[:, :, None] - values.T[:, None]).astype(float)
    members = labels[:, None] == np.arange(len(TABLE))
    with np.errstate(invalid="ignore"):
        return members.T @ signs @ members / np.outer(*[members.sum(axis=0)] * 2)


@given(*CASES, st.sampled_from([1, 9, 70]), st.booleans())
def test_scores_count_every_pair(seed, size, dtype, parts, is_permuted):
    random = np.random.default_rng(seed)
    (values, block), rows = awkward(random, size, dtype), random.integers(size, size=size)
    labels = random.choice(4, (size, parts if is_permuted else 1), p=[0.5, 0.3, 0.15, 0.05])
    labels = np.broadcast_to(labels, (size, parts)).astype(np.int16, order="C")
    times = np.ones_like(labels) if is_permuted else random.poisson(1, labels.shape).astype("u1")
    counts = np.array([np.bincount(*each, 4) for each in zip(labels.T, times.T, strict=True)])
    counts *= random.random(counts.shape) < 0.9
    own = (None, labels) if is_permuted else (labels[:, 0], times)
    found = ranked(TABLE, rows, *own, counts).scores(block)
    for part in range(parts)[-3:]:
        taken = np.arange(size).repeat(times[:, part])
        pairs = dominance(values[rows[taken]], labels[taken, part])
        for scores, trait in zip(found[part], TABLE.T, strict=True):
            present, absent = ((trait == side) & (counts[part] > 0) for side in (1, 0))
            between = pairs[:, present][..., absent]
            expected = between.mean(axis=(1, 2)) if between.size else NAN
            np.testing.assert_allclose(scores, expected, atol=1e-13)


def test_rounding_does_not_build_up_over_a_million_rows():
    labels = np.r_[np.zeros(700_001), np.ones(299_999), np.full(77, 2)].astype(np.int16)
    rows = np.arange(len(labels))
    block = ncd.Block.of(rows[:, None] * [1.0, -1.0], rows, len(rows))
    times, counts = np.ones((len(rows), 1), np.uint8), np.bincount(labels)[None]
    found = ranked(np.c_[[0, 1, 1.0]], rows, labels, times, counts).scores(block)
    np.testing.assert_allclose(found.ravel(), [1, -1], rtol=TIE / 2)


def test_sorting_ends_soon_after_ctrl_c():
    block, interrupted = awkward(np.random.default_rng(0), 9, "f")[1], threading.Event()

    def task():
        interrupted.wait(10)
        return list(sorted_units(block, np.arange(9)))

    with suppress(KeyboardInterrupt), thread_pool(1, "test") as pool:
        running = pool.submit(task)
        while not running.running():
            time.sleep(0.001)
        raise KeyboardInterrupt
    interrupted.set()
    assert isinstance(running.exception(), CancelledError)
    assert task()
