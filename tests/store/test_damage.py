"""Damage is never read as data."""

import json

import numpy as np
import pytest

import ncd
from tests.store.runs import X, Y, model

pytestmark = pytest.mark.usefixtures("small_bands")


def assert_refused(store, message):
    with pytest.raises(ncd.StoreError, match=message):
        ncd.verify(store)
    with pytest.raises(ncd.StoreError, match=message):
        ncd.profile(ncd.open(store))


@pytest.mark.parametrize(
    "pairs",
    [
        [("a/0/c/1/0", "b/0/c/1/0")],
        [("a/0/c/1/0", "a/0/c/2/0")],
        [("a/0/c/1/0", "a/1/c/1/0")],
        [("a/0", "b/0")],
        [("a/0/c", "a/1/c"), ("a/0/checksums", "a/1/checksums")],
    ],
)
def test_files_that_changed_places_are_refused(tmp_path, pairs):
    for name, scale in (("a", -1), ("b", -2)):
        ncd.record(model(), [(X * scale, Y)], "*", store=tmp_path / name)
    for first, second in pairs:
        for old, new in ((first, "spare"), (second, first), ("spare", second)):
            (tmp_path / old).rename(tmp_path / new)
    assert_refused(tmp_path / "a", "a/0/.* belongs to another recording")


def test_chunks_that_changed_places_in_a_shard_are_refused(store):
    data, size = (store / "0/c/1/0").read_bytes(), 16 * 35 * 4 + 4
    (store / "0/c/1/0").write_bytes(data[size : 2 * size] + data[:size] + data[2 * size :])
    assert_refused(store, "0/c/1/0 belongs to .* another place")


@pytest.mark.parametrize("damage", ["delete", "truncate", "extend", "flip"])
def test_every_damaged_file_is_named(store, damage):
    random = np.random.default_rng(0)
    files = [each for each in store.rglob("*") if each.is_file() and each.parent != store]
    assert ncd.verify(store) == len(files) == 26
    for file in files:
        data = file.read_bytes()
        place = random.choice([random.integers(len(data)), len(data) - 7])
        flipped = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
        file.unlink()
        if damage != "delete":
            file.write_bytes(
                {"truncate": data[:place], "extend": data + b"0", "flip": flipped}[damage]
            )
        name = str(file.relative_to(store))
        with pytest.raises(ncd.StoreError, match=name):
            ncd.verify(store)
        if file.name != "zarr.json":
            with pytest.raises(ncd.StoreError, match=name):
                (ncd.profile(ncd.open(store)), ncd.open(store).samples)
        file.write_bytes(data)


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 2}, "newer.*Upgrade"), ({"rows": 99}, "damaged")]
)
def test_a_newer_or_altered_manifest_is_refused(store, change, message):
    root = json.loads((store / "zarr.json").read_text())
    root["attributes"]["ncd"] |= change
    (store / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(ncd.StoreError, match=message):
        ncd.open(store)
