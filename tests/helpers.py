"""What the tests of several folders share."""

import pandas as pd
import xarray as xr


def assert_identical(first, second):
    """Two results, as tables or as xarray's objects, agree to the last bit."""
    if isinstance(first, pd.DataFrame):
        pd.testing.assert_frame_equal(first, second, check_exact=True)
    else:
        xr.testing.assert_identical(first, second)
