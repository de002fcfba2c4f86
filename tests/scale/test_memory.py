import psutil
import pytest

from ncd.core import budget, machine

MIB = 2**20


@pytest.fixture(autouse=True)
def no_job(monkeypatch):
    for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": 300 * MIB}, 300),
        ("0::/job/step", {"job/memory.max": 200 * MIB, "job/step/memory.max": "max"}, 200),
        ("5:cpu:/a\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 100 * MIB}, 100),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
        ("0::/mine", {"other/memory.max": MIB}, None),
    ],
)
def test_limits_of_containers(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    whole = psutil.virtual_memory().total
    assert machine.memory_limit(tmp_path) == (expected * MIB if expected else whole)


def test_limits_of_slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert machine.memory_limit(tmp_path) == psutil.virtual_memory().total
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    assert machine.memory_limit(tmp_path) == 300 * MIB
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "500")
    assert machine.memory_limit(tmp_path) == 500 * MIB


@pytest.mark.parametrize(("limit", "expected"), [(24e9, 6e9), (1e9, 512e6)])
def test_the_default_budget_follows_the_limit(monkeypatch, limit, expected):
    monkeypatch.delenv("NCD_MEMORY")
    monkeypatch.setattr(machine, "memory_limit", lambda: limit)
    monkeypatch.setattr(budget, "_default", budget._default.__wrapped__)
    assert budget.budget() == expected
