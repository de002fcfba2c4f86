import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("kills", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_a_killed_run_is_refused_and_resumes_to_the_same_values(tmp_path, kills):
    script = Path(__file__).with_name("killed_writer.py")
    result = subprocess.run(
        [sys.executable, script, tmp_path, str(kills)], capture_output=True, text=True, timeout=900
    )
    print(result.stdout)
    assert result.returncode == 0, result.stderr
