import inspect
import json
from pathlib import Path

import pytest
import typer

import ncd
from benchmarks import __main__ as benchmarks
from benchmarks.calls import catalogue
from benchmarks.calls.__main__ import rows_of
from benchmarks.timing import race
from ncd.cli.commands import app


def test_the_benchmarks_check_their_peers_and_write_json_and_a_plot(tmp_path):
    benchmarks.main(["analysing"], rounds=1, size=0.01, device="cpu", out=tmp_path)
    rows = json.loads((tmp_path / "1/results.json").read_text())["results"]
    assert {"NumPy script, data in RAM", "compare"} <= {row["rival"] for row in rows}
    assert (tmp_path / "1/ratios.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_libraries_stand_in_for_the_shard_code(tmp_path):
    for library in ("zarrs", "tensorstore"):
        pytest.importorskip(library)
    benchmarks.main(["libraries"], rounds=1, size=0.01, device="cpu", out=tmp_path)
    rows = json.loads((tmp_path / "1/results.json").read_text())["results"]
    assert {"zarrs", "tensorstore + CRC"} <= {row["rival"] for row in rows}


def test_a_peer_with_another_answer_is_not_timed():
    def check(name, answer):
        assert answer == 1, name

    with pytest.raises(AssertionError, match=r"^wrong"):
        race("work", {"right": lambda: 1, "wrong": lambda: 2}, 1, check=check)


def test_the_catalogue_names_every_public_call_and_command():
    source = Path(catalogue.__file__).read_text()
    calls = [name for name in ncd.__all__ if inspect.isfunction(getattr(ncd, name))]
    missing = {name for name in calls if f"ncd.{name}" not in source}
    missing |= {name for name in ncd.plot.__all__ if f'"{name}"' not in source}
    assert missing == {"memory_budget"}
    commands = typer.main.get_command(app).commands
    assert {line.split()[0] for line in catalogue.COMMANDS} == set(commands)


@pytest.mark.slow
def test_every_call_of_the_catalogue_runs():
    rows = list(rows_of(3000, commands=True))
    assert min(row["seconds"] for row in rows) > 0
