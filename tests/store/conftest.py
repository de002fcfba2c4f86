import tempfile

import pytest

import ncd
from tests.store.runs import BATCHES, model


@pytest.fixture
def store(tmp_path):
    ncd.record(model(), BATCHES, "*", store=tmp_path / "run.zarr")
    return tmp_path / "run.zarr"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Lists the temporary stores."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("ncd-*"))
