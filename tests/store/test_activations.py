import gc
import tempfile
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ncd
from tests.helpers import shard_by

COPY = nn.Sequential(nn.Identity())


def batches_of(values, labels, size):
    return [(values[i : i + size], labels[i : i + size]) for i in range(0, len(values), size)]


@given(
    rows=st.integers(1, 150),
    units=st.sampled_from([1, 64, 65, 131]),
    batch=st.integers(1, 160),
    band=st.integers(1, 70),
)
def test_batch_size_and_chunk_size_change_nothing(rows, units, batch, band):
    random = np.random.default_rng(rows)
    values, labels = random.normal(size=(rows, units)).astype("f4"), random.integers(-1, 3, rows)
    labels[-1] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ncd.store.memory_sink._ARRAY_BYTES", 10**12)  # so that it goes to disk
        shard_by(band, patch)
        acts = ncd.record(COPY, batches_of(values, labels, batch), "0")
    direct = ncd.from_arrays({"0": values}, labels)
    np.testing.assert_array_equal(acts["0"], values[labels >= 0])
    pd.testing.assert_frame_equal(acts.samples, direct.samples)
    xr.testing.assert_identical(ncd.profile(acts), ncd.profile(direct))


@pytest.mark.usefixtures("small_bands")
def test_the_store_opens_in_plain_xarray_without_a_warning(tmp_path):
    model = nn.Sequential()
    for name in ("a/b", "label", "Fc", "fc", "é"):
        model.add_module(name, nn.Tanh())
    x = torch.randn(40, 131, generator=torch.Generator().manual_seed(0))
    acts = ncd.record(
        model, [(x, ["é", "b"] * 20, {"speaker": ["007", "NA"] * 20})], "*", store=tmp_path / "s"
    )
    with warnings.catch_warnings(action="error"):
        plain = xr.open_zarr(tmp_path / "s").load()
        xr.testing.assert_equal(plain, xr.open_zarr(tmp_path / "s", consolidated=False))
    stored = {array.attrs["layer"]: array for array in plain.values() if "layer" in array.attrs}
    assert ncd.open(tmp_path / "s").layers == acts.layers == ["a/b", "label", "Fc", "fc", "é"]
    for depth, layer in enumerate(acts.layers, 1):
        np.testing.assert_array_equal(stored[layer], nn.Sequential(*[nn.Tanh()] * depth)(x))
    assert [plain["label"].attrs["classes"][code] for code in plain["label"].values[:2]] == [
        "é",
        "b",
    ]
    assert (
        plain["speaker"].values[:2].tolist()
        == acts.samples["speaker"][:2].tolist()
        == ["007", "NA"]
    )
    assert plain.attrs["ncd"]["format"] == 1
    assert acts.provenance["torch"] == torch.__version__


@pytest.mark.usefixtures("small_bands")
@pytest.mark.parametrize(
    "key",
    [
        np.s_[3],
        np.s_[5:40:3, 60:70],
        np.s_[::-1, 99],
        np.s_[[30, 2, 2], [70, 1]],
        np.s_[:0],
        np.s_[-1, -1],
    ],
)
@pytest.mark.parametrize("stored", [False, True])
def test_a_layer_is_indexed_lazily_like_an_array(tmp_path, key, stored):
    values = np.arange(6000, dtype="f4").reshape(60, 100)
    keep, store = np.arange(60) % 4 > 0, tmp_path / "s" if stored else None
    acts = ncd.record(COPY, [(values, np.arange(60))], "0", store=store).select(keep)
    np.testing.assert_array_equal(acts["0"][key], xr.DataArray(values[keep])[key])


def test_a_temporary_store_lasts_as_long_as_anything_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("ncd.store.memory_sink._ARRAY_BYTES", 10**12)
    layer = ncd.record(COPY, [(torch.ones(2, 2), [0, 1])], "0").select([True, False])["0"]
    gc.collect()
    assert list(tmp_path.iterdir())
    assert layer.values.tolist() == [[1, 1]]
    del layer
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_nothing_is_printed_to_a_pipe(capfd, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("tqdm.std.time", lambda: next(ticks))
    ncd.profile(ncd.record(COPY, [(torch.ones(2, 2), [0, 1])] * 9, "0"))
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    ncd.record(COPY, [(torch.ones(2, 2), [0, 1])] * 9, "0")
    assert "Recording about 0.6 kB" in capfd.readouterr().err


def test_from_arrays_does_not_copy(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4, 3), "f2"))
    mapped, tensor = (
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        torch.ones(4, 2, requires_grad=True),
    )
    acts = ncd.from_arrays({"m": mapped, "t": tensor}, [10, 9, 10, 2])
    assert np.shares_memory(acts["m"].values, mapped)
    assert np.shares_memory(acts["t"].values, tensor.detach().numpy())
    assert acts.classes == ("2", "9", "10")


@pytest.mark.parametrize(
    ("layers", "labels", "options", "message"),
    [
        (np.ones((2, 2)), [0, 1], {}, "layer name"),
        ({"x": np.ones((3, 2))}, [0, 1], {}, "3 rows"),
        ({"x": np.ones((2, 2, 2))}, [0, 1], {}, "samples × units"),
        ({"x": np.ones((2, 2), complex)}, [0, 1], {}, "real numbers"),
        ({"x": np.ones((2, 2))}, ["a", np.nan], {}, "missing"),
        ({"x": np.ones((2, 2))}, [0, 1], {"classes": ["a", "a "]}, "named twice"),
        ({"x": np.ones((2, 2))}, [0, 1], {"classes": {"a", "b"}}, "in the order"),
        ({"x": np.ones((2, 2))}, [0, 1], {"groups": {"g": [1]}}, "Group 'g'"),
        ({"x": np.ones((30_001, 1))}, np.arange(30_001), {}, "limit is 30,000"),
    ],
)
def test_bad_arrays_are_refused(layers, labels, options, message):
    with pytest.raises(ncd.NcdError, match=message):
        ncd.from_arrays(layers, labels, **options)


def test_classes_are_merged_and_dropped_after_recording():
    acts = ncd.from_arrays({"x": np.arange(5)[:, None]}, ["e", "ɛ", "sil", "a", "e"])
    changed = acts.relabel({"e": "E", "ɛ": "E"}, drop="sil")
    assert changed.classes == ("a", "E")
    assert changed.samples["label"].tolist() == ["E", "E", "a", "E"]
    assert changed["x"].values.ravel().tolist() == changed.samples["item"].tolist() == [0, 1, 3, 4]
    assert changed.relabel({"E": "a"}).provenance["relabelled"] == {
        "a": "a",
        "e": "a",
        "ɛ": "a",
        "sil": None,
    }
    with pytest.raises(ncd.NcdError, match="Did you mean 'sil'"):
        acts.relabel(drop=["SIL"])


def test_select_takes_booleans_only_and_follows_a_series_index():
    acts = ncd.from_arrays({"x": np.arange(3)[:, None]}, list("cab"))
    assert acts.select(acts.samples.sort_values("label")["label"] == "c").samples[
        "label"
    ].tolist() == ["c"]
    for mask, message in (
        ([0, 1, 1], "not int"),
        ([True], r"shape \(1,\)"),
        ([False] * 3, "leaves no sample"),
    ):
        with pytest.raises(ncd.NcdError, match=message):
            acts.select(mask)


def test_without_takes_row_numbers_and_never_reads_a_mask_as_rows_0_and_1():
    acts = ncd.from_arrays({"x": np.arange(4)[:, None]})
    for rows in ([2, -1], {2, 3}, range(2, 4), torch.tensor([2, 3]), (n for n in (2, 3))):
        assert acts.without(rows).column("item").tolist() == [0, 1]
    assert acts.without([]) is acts
    for rows in (acts.samples["item"] > 2, np.arange(4) > 2, [1.5], ["1"], [4], [-5]):
        with pytest.raises(ncd.NcdError, match="numbers of rows"):
            acts.without(rows)


@pytest.mark.parametrize("blank", [None, np.nan, pd.NA])
def test_a_blank_in_a_table_of_merges_drops_its_class(blank):
    acts = ncd.from_arrays({"x": np.arange(3)[:, None]}, ["e", "sil", "sp"])
    merge = {"e": "E", "sil": blank, "sp": blank}
    assert acts.relabel(merge).classes == acts.relabel(pd.Series(merge)).classes == ("E",)


@pytest.mark.parametrize("values", [[np.inf, 2.5], [1e20, 2.5], [np.inf, 2], [None, -np.inf]])
def test_a_list_of_real_numbers_stays_numbers_however_large(values):
    acts = ncd.from_arrays({"x": np.eye(2)}, groups={"snr": values})
    np.testing.assert_array_equal(acts.column("snr"), np.array(values, float), strict=True)
    with pytest.raises(ncd.NcdError, match="neither"):
        ncd.from_arrays({"x": np.eye(2)}, np.array([1e20, 1]))


def test_a_full_temporary_disk_names_a_mend_that_can_work(monkeypatch):
    def full(*_):
        raise OSError("No space left")

    monkeypatch.setattr("ncd.store.memory_sink._ARRAY_BYTES", 10**12)
    monkeypatch.setattr("ncd.store.shards.Geometry.write", full)
    with pytest.raises(ncd.StoreError, match=r"No space left.*TMPDIR.*`store`"):
        ncd.record(COPY, [(torch.ones(2, 2), [0, 1])], "0")


@pytest.mark.parametrize(
    "values",
    [[1, 2**63, 2**63 + 1], [-1, 2**63, 2**63 + 1], [2**70, 1], np.array([2**63, 1], np.uint64)],
)
def test_groups_that_are_huge_integers_stay_apart(values):
    acts = ncd.from_arrays({"x": np.ones((len(values), 1))}, groups={"id": values})
    assert acts.column("id").tolist() == acts.samples["id"].tolist() == list(map(str, values))


def test_from_arrays_takes_items_and_positions():
    values, labels = np.ones((4, 2)), [0, -100, 1, 1]
    acts = ncd.from_arrays({"x": values}, labels, items=list("aabb"), positions=[0, 1, 0, 1])
    assert acts.samples.values.tolist() == [["0", "a", 0], ["1", "b", 0], ["1", "b", 1]]
    for options, message in (
        ({"items": [0, 1]}, "`items` has the shape"),
        ({"positions": range(4)}, "Pass both"),
        ({"items": [0, 1, None, 2]}, "`items` is missing"),
    ):
        with pytest.raises(ncd.NcdError, match=message):
            ncd.from_arrays({"x": values}, labels, **options)
