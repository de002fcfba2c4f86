"""What the tests of several folders share."""

import tracemalloc
from contextlib import contextmanager

import pandas as pd
import xarray as xr


def assert_identical(first, second):
    """Two results, as tables or as xarray's objects, agree to the last bit."""
    if isinstance(first, pd.DataFrame):
        pd.testing.assert_frame_equal(first, second, check_exact=True)
    else:
        xr.testing.assert_identical(first, second)


@contextmanager
def allocating_under(limit):
    """What the block allocates never adds up to `limit` bytes."""
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < limit, f"{peak:,} bytes were allocated"


def shard_by(rows, patch):
    """Give stores shards of so many rows, so that a little data crosses many of them."""
    for name, value in (("_BAND_BYTES", 0), ("_LAYER_BYTES", 0), ("_BAND_ROWS", rows)):
        patch.setattr(f"ncd.store.planning.{name}", value)
