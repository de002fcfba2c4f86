import json

import numpy as np
import pandas as pd
import pytest

from ncd.concepts import Concepts
from ncd.core.errors import NcdError

NAN = np.nan


@pytest.fixture(params=["frame", ".csv", ".xlsx", ".json", ".yaml"])
def matrix(request, tmp_path):
    """Read columns of cells from each kind of source, and give the matrix by column."""

    def matrix(*columns, **options):
        cells = {f"f{i}:x": column for i, column in enumerate(columns)}
        frame = pd.DataFrame(cells, list("abcd")[: len(columns[0])])
        path = tmp_path / f"t{request.param}"
        if request.param == "frame":
            return Concepts.from_frame(frame, **options).matrix.T
        if request.param == ".csv":
            frame.to_csv(path)
        elif request.param == ".xlsx":
            frame.to_excel(path)
        else:
            path.write_text(json.dumps(frame.to_dict("index")))
        return Concepts.read(path, **options).matrix.T

    return matrix


@pytest.mark.parametrize(
    "columns",
    [
        [[1, 0, "-"]],
        [[1, 0, -1]],
        [[1.0, 0.0, -1.0]],
        [["+", 0, -1]],
        [["yes", 0, "−"]],
        [["yes", "no", "-"]],
        [[True, False, -1]],
        [["yes", "no", 0]],
        [["+", "-", "-"], [1, 1, 0]],
        [["+", "-", "-"], ["yes", "no", "-"]],
    ],
)
def test_two_spellings_that_could_mean_absent_are_refused(matrix, columns):
    with pytest.raises(NcdError, match=r"ambiguous.* row .* column .* row .* column .*absent="):
        matrix(*columns)


@pytest.mark.parametrize(
    ("column", "absent", "expected"),
    [
        ([1, 0, "-"], "0", [1, 0, NAN]),
        ([1, 0, "-"], "-", [1, NAN, 0]),
        ([1, 0, -1], "-", [1, NAN, 0]),
        ([1, 0, -1], 0, [1, 0, NAN]),
        ([1, 0, -1], "0,-1", [1, 0, 0]),
        (["+", 0, "-"], "0", [1, 0, NAN]),
        (["yes", "no", "-"], "no", [1, 0, NAN]),
        (["yes", "no", 0], "no,0", [1, 0, 0]),
    ],
)
def test_absent_settles_the_meaning(matrix, column, absent, expected):
    np.testing.assert_array_equal(matrix(column, absent=absent), [expected])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([["+", "-", 0]], [[1, 0, NAN]]),
        ([[1, -1, None]], [[1, 0, NAN]]),
        ([["yes", "no", 1, 0]], [[1, 0, 1, 0]]),
        ([["yes", "no"], [0, 1]], [[1, 0], [0, 1]]),
        ([["yes", "no"], ["-", "+"]], [[1, 0], [0, 1]]),
    ],
)
def test_spellings_with_one_reading_need_no_argument(matrix, columns, expected):
    np.testing.assert_array_equal(matrix(*columns), expected)


@pytest.mark.parametrize("absent", ["1", "", "minus"])
def test_absent_must_spell_absence(absent):
    with pytest.raises(NcdError, match="`absent` must be"):
        Concepts.from_frame(pd.DataFrame({"x": [1, 0]}), absent=absent)
