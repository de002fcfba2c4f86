"""Arrays from any framework reach a store whole, or are refused."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import ncd

pytestmark = pytest.mark.usefixtures("small_bands")

X = np.random.default_rng(0).normal(size=(60, 70)).astype("f4")
Y = np.arange(60) % 3


class Tensor:
    """Like those of JAX and TensorFlow, it shows its values only to `np.asarray`."""

    __slots__ = ("read",)

    def __init__(self, values):
        self.read = lambda: np.asarray(values)

    def __array__(self, dtype=None, copy=None):
        return self.read()


def batches(x=X, stop=None):
    for start in range(0, 60, 6):
        if start == stop:
            raise KeyboardInterrupt
        yield Tensor(x[start : start + 6].copy()), Tensor(Y[start : start + 6])


def compute(inputs):
    return {"twice": 2 * np.asarray(inputs), "few": Tensor(np.asarray(inputs)[:, :3])}


def assert_whole(acts):
    np.testing.assert_array_equal(acts["twice"], 2 * X)
    np.testing.assert_array_equal(acts["few"], X[:, :3])
    assert acts.samples[["item", "position"]].values.tolist() == [[at, -1] for at in range(60)]
    assert acts.codes.tolist() == Y.tolist()


@pytest.fixture
def unfinished(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        ncd.write_arrays(batches(stop=42), tmp_path / "s", compute=compute)
    return tmp_path / "s"


def test_torch_is_never_imported(tmp_path):
    code = """
import sys, ncd
for resume in (False, True):
    ncd.write_arrays([({"a": [[1], [2]]}, ["x", "y"])], sys.argv[1], resume=resume)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "s"], check=True)
    acts = ncd.open(tmp_path / "s")
    assert (acts["a"].values.tolist(), acts.provenance.check_rows) == ([[1], [2]], None)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "f2", ">f8", "i1", bool])
def test_any_real_type_is_stored_as_float32(tmp_path, dtype):
    acts = ncd.write_arrays([({"a": Tensor(X.astype(dtype))}, Y)], tmp_path / "s")
    np.testing.assert_array_equal(acts["a"].values, X.astype(dtype).astype("f4"), strict=True)


def test_positions_keep_their_labels_items_and_groups(tmp_path):
    values, labels = X.reshape(10, 2, 3, 70), Y.reshape(10, 2, 3) - 1
    given = [
        ({"a": values[at]}, labels[at], {"speaker": list("vwxyz"), "half": at.start, "no": None})
        for at in (slice(0, 5), slice(5, 10))
    ]
    acts = ncd.write_arrays(given, tmp_path / "s", classes=["p", "q"], groups=["speaker", "half"])
    kept = [place for place in np.ndindex(10, 2, 3) if labels[place] >= 0]
    np.testing.assert_array_equal(acts["a"], [values[place] for place in kept])
    assert acts.samples.values.tolist() == [
        ["pq"[labels[i, r, c]], "vwxyz"[i % 5], i // 5 * 5, i, 3 * r + c] for i, r, c in kept
    ]


def test_a_batch_may_name_its_items_and_positions(tmp_path):
    places = {"item": [7, 7, 2], "position": [4, 5, 0]}
    acts = ncd.write_arrays([({"a": X[:3]}, Y[:3], places)], tmp_path / "s")
    assert (acts.samples[["item", "position"]].to_dict("list"), acts.groups) == (places, ())


def test_resume_computes_only_the_first_batch_and_the_unfinished_ones(unfinished):
    seen = []

    def noting(inputs):
        seen.append(X[:, 0].tolist().index(np.asarray(inputs)[0, 0]))
        return compute(inputs)

    assert_whole(ncd.write_arrays(batches(), unfinished, compute=noting, resume=True))
    assert seen == [0, 0, 42, 48, 54]
    with pytest.raises(ncd.StoreError, match="overwrite=True"):
        ncd.write_arrays(batches(), unfinished, compute=compute)
    assert len(ncd.write_arrays([({"a": X[:2]}, Y[:2])], unfinished, overwrite=True)) == 2


def test_resume_refuses_other_data_or_another_function(unfinished):
    changed, noise, scales = X.copy(), np.roll(X[:6], 1) / 20, iter([1, 2])
    changed[20, 5] += 1
    for given, function, message in (
        (batches(changed), compute, "batch 3 differs"),
        (batches(), lambda x: compute(np.asarray(x) + noise), "another `compute`"),
        (batches(), lambda x: {"twice": 2 * np.asarray(x)}, "other layers"),
        (batches(), lambda x: compute(np.asarray(x) * next(scales)), "keeps state"),
    ):
        with pytest.raises(ncd.StoreError, match=message):
            ncd.write_arrays(given, unfinished, compute=function, resume=True)
    assert_whole(ncd.write_arrays(batches(), unfinished, compute=compute, resume=True))


def test_a_function_that_changes_its_inputs_can_be_resumed(tmp_path):
    def write(count, **options):
        given = ((X[6 * at : 6 * at + 6].copy(), Y[6 * at : 6 * at + 6]) for at in range(10))
        calls = iter(range(count))

        def doubling(inputs):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return compute(np.multiply(inputs, 2, out=inputs) / 2)

        return ncd.write_arrays(given, tmp_path / "s", compute=doubling, **options)

    with pytest.raises(KeyboardInterrupt):
        write(4)
    assert_whole(write(99, resume=True))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (({"a": X[:6, :5]}, Y[:6]), "from 70 in the first batch to 5"),
        (({"b": X[:6]}, Y[:6]), "has the layers 'a'"),
        (({"a": X[:5]}, Y[:6]), r"shape \(5, 70\), and the labels \(6,\)"),
        (({"a": X.reshape(6, 10, 70)}, Y[:6]), "a label per position"),
        (({"a": X[0, :6]}, Y[:6]), "items × units"),
        (({"a": [[1, 2], [3]]}, Y[:2]), "ragged"),
        (({"a": X[:6] * 1j}, Y[:6]), "real numbers"),
        (({"a": None}, Y[:6]), "real numbers"),
        ((X[:6], Y[:6]), "layer name"),
        ({"a": X[:6]}, r"\(inputs, labels\)"),
        (({"a": X[:1]}, 0), "single label"),
        (({"a": X[:6]}, Y[:6] + 1), "A label is 3"),
        (({"a": X[:6]}, list("abcabc")), "one kind"),
        (({"a": X[:6]}, Y[:6], {"site": 1}), "has the groups"),
        (({"a": X[:6]}, Y[:6], {"site": [1, 2]}), "Group 'site' has the shape"),
        (({"a": X[:6]}, Y[:6], {"label": 1}), "cannot be named"),
        (({"a": X[:6]}, Y[:6], {"item": 1}), "same in every batch"),
    ],
)
def test_a_bad_batch_is_refused_and_loses_nothing(tmp_path, batch, message):
    good = [({"a": X[at : at + 20]}, Y[at : at + 20]) for at in (0, 20, 40)]
    with pytest.raises(ncd.NcdError, match=message):
        ncd.write_arrays([*good[:2], batch], tmp_path / "s", classes=list("abc"))
    acts = ncd.write_arrays(good, tmp_path / "s", classes=list("abc"), resume=True)
    np.testing.assert_array_equal(acts["a"], X)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([], {}, "no batches"),
        (3, {}, "a loader or a list"),
        ([(X, Y)], {"compute": "f"}, "must be a function"),
        ([(X, Y)], {"compute": np.abs}, "must return"),
        ([({"a": X}, Y)], {"groups": "site"}, "no group"),
        ([({"a": X}, Y, {"position": Y})], {}, "Give both"),
        ([({"a": X}, Y, {"item": Y, "position": Y / 2})], {}, "whole numbers"),
    ],
)
def test_a_bad_start_writes_nothing(tmp_path, given, options, message):
    with pytest.raises(ncd.NcdError, match=message):
        ncd.write_arrays(given, tmp_path / "s", **options)
    assert not list(tmp_path.iterdir())
