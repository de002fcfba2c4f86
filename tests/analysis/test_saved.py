import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ncd


def assert_same(a, b):
    for part in ("profile", "scores", "evidence"):
        xr.testing.assert_identical(getattr(a, part), getattr(b, part))
    pd.testing.assert_frame_equal(a.detectors, b.detectors)
    xr.testing.assert_identical(a.threshold_curve(), b.threshold_curve())
    assert (a.plugins, a.fingerprint) == (b.plugins, b.fingerprint)
    assert (a.concepts, a.settings, a.provenance, repr(a)) == (
        b.concepts,
        b.settings,
        b.provenance,
        repr(b),
    )


@pytest.mark.parametrize("options", [{}, {"method": "auroc", "fdr": 0.1}, {"threshold": 1}])
def test_a_dissection_comes_back_whole(simulated, tmp_path, options):
    found = ncd.dissect(simulated.acts, simulated.concepts, **options)
    found.save(tmp_path / "found.ncd")
    loaded = ncd.load(tmp_path / "found.ncd")
    assert_same(found, loaded)
    xr.testing.assert_identical(
        *(ncd.compare(each, simulated.acts, "group") for each in (found, loaded))
    )
    xr.testing.assert_identical(found.embed(simulated.acts), loaded.embed(simulated.acts))


def test_save_replaces_only_a_dissection_and_only_when_asked(found, tmp_path):
    path, notes = tmp_path / "found.ncd", tmp_path / "notes.txt"
    found.save(path)
    notes.write_text("mine")
    with pytest.raises(ncd.NcdError, match="overwrite=True"):
        found.save(path)
    found.save(path, overwrite=True)
    for other, message in ((notes, "not a saved dissection"), (tmp_path, "not a plain file")):
        with pytest.raises(ncd.NcdError, match=message):
            found.save(other, overwrite=True)
    assert notes.read_text() == "mine"
    assert sorted(tmp_path.iterdir()) == [path, notes]


def test_a_failed_save_keeps_the_old_file(found, simulated, tmp_path, monkeypatch):
    other = ncd.dissect(simulated.acts, simulated.concepts, threshold=0.5, permutations=0)
    found.save(tmp_path / "found.ncd")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(ncd.NcdError, match="No space"):
        other.save(tmp_path / "found.ncd", overwrite=True)
    assert_same(found, ncd.load(tmp_path / "found.ncd"))


def test_damage_is_an_error_or_harmless(found, tmp_path):
    path = tmp_path / "found.ncd"
    found.save(path)
    data, refused = path.read_bytes(), 0
    for place in np.linspace(0, len(data) - 1, 100).astype(int):
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]):
            path.write_bytes(damaged)
            try:
                assert_same(found, ncd.load(path))
            except ncd.StoreError:
                refused += 1
    assert refused > 180


@pytest.mark.parametrize(
    ("member", "message"),
    [("ncd_dissection", "format 4, which is newer"), ("concepts", "allow_pickle")],
)
def test_a_newer_format_and_a_pickle_are_refused(found, tmp_path, member, message):
    found.save(tmp_path / "found.ncd")
    arrays = dict(np.load(tmp_path / "found.ncd"))
    manifest = json.dumps(json.loads(arrays["ncd_dissection"].tobytes()) | {"format": 4})
    arrays[member] = (
        np.array([print]) if member == "concepts" else np.frombuffer(manifest.encode(), "u1")
    )
    np.savez(tmp_path / "other.npz", **arrays)
    with pytest.raises(ncd.StoreError, match=message):
        ncd.load(tmp_path / "other.npz")
