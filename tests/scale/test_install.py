"""What loads when, and the kernels on other processors and in a read-only install."""

import os
import subprocess
import sys

import pytest

import ncd

KERNELS = """
import numpy as np, ncd
from tests.reduce.awkward import assert_equals_numpy, mixed_units
values = mixed_units(np.random.default_rng(0), 900, 70).astype("f4")
assert_equals_numpy(values, np.minimum(np.arange(900) // 50, 2), 3)
"""


def run(code, root, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        cwd=root,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_heavy_libraries_load_only_where_they_are_needed(pytestconfig):
    code = """
import sys, ncd
def loaded(): print(*[name for name in ("torch", "numba", "matplotlib") if name in sys.modules])
loaded()
simulation = ncd.testing.simulate()
repr(ncd.compare(ncd.dissect(simulation.acts, simulation.concepts), simulation.acts))
loaded()
"""
    assert run(code, pytestconfig.rootpath).splitlines() == ["", "numba"]


def test_kernels_work_without_avx512_and_without_a_cache_folder(pytestconfig):
    no_cache = "from numba.core.caching import CacheImpl; CacheImpl._locator_classes = []\n"
    check = "from ncd.reduce.kernels.rows import scatter; print(scatter.stats.cache_path)"
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    assert run(no_cache + KERNELS + check, pytestconfig.rootpath, **generic).strip() == "None"


def test_kernels_are_compiled_once(pytestconfig, simulated):
    ncd.profile(simulated.acts)
    code = """
import ncd
ncd.profile(ncd.testing.simulate().acts)
from ncd.reduce.kernels.select import _select as kernel
print(len(kernel.stats.cache_hits), len(kernel.stats.cache_misses))
"""
    assert run(code, pytestconfig.rootpath).split() == ["1", "0"]


def test_the_memory_budget_is_read_and_restored(monkeypatch):
    from ncd.core.budget import budget

    monkeypatch.setenv("NCD_MEMORY", "2 GiB")
    with ncd.memory_budget("1.5gb"):
        assert budget() == 1_500_000_000
    assert budget() == 2**31
    with pytest.raises(ncd.NcdError, match="8 MB or more"):
        ncd.memory_budget(512)
