import os

import pytest
from hypothesis import HealthCheck, settings

import ncd

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# What is refused, or goes to disk, should not depend on the machine that runs the tests.
os.environ["NCD_MEMORY"] = "1GB"
# Each worker has one core. More of torch's threads would spin as they wait for it.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def small_bands(monkeypatch):
    from tests.helpers import shard_by  # it loads NumPy, which must follow the settings above

    shard_by(16, monkeypatch)


@pytest.fixture(scope="session")
def simulated():
    return ncd.testing.simulate(layers=2, class_effect=1.0, strength=3.0)


@pytest.fixture(scope="session")
def found(simulated):
    return ncd.dissect(simulated.acts, simulated.concepts)
