import json

import pytest

from benchmarks import __main__ as benchmarks
from benchmarks.timing import race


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
    def check(_name, answer):
        assert answer == 1

    with pytest.raises(AssertionError):
        race("work", {"right": lambda: 1, "wrong": lambda: 2}, 1, check=check)
