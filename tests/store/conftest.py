import pytest

import ncd
from tests.store.runs import BATCHES, model


@pytest.fixture
def store(tmp_path):
    ncd.record(model(), BATCHES, "*", store=tmp_path / "run.zarr")
    return tmp_path / "run.zarr"
