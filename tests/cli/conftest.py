import sys

import numpy as np
import pytest

from ncd.cli import main

LAB = """
import torch
def model():
    return torch.nn.Sequential(torch.nn.ReLU())
def loader():
    labels = torch.arange(40) % 4
    x = torch.stack([labels < 2, labels == 9], 1).float()
    return [(x, labels, {"speaker": ["=p"] * 20 + ["q"] * 20})]
"""
LABELS = np.arange(40) % 4


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "cli_lab.py").write_text(LAB)
    (tmp_path / "t.csv").write_text("class,t\na,+\nb,+\nc,-\nd,-\n")
    np.save("x.npy", np.column_stack([LABELS < 2, LABELS * 0]))

    def command(line, status=0):
        assert main(line.split()) == status, capsys.readouterr()
        printed = capsys.readouterr()
        if status:
            assert printed.out == ""
            assert printed.err.count("\n") == 1
        return printed.err if status else printed.out

    return command
