import numpy as np
import pandas as pd
import pytest

from benchmarks.calibration import random_designs
from benchmarks.calibration.designs import Study, draw, oracle_of, rebuild, share_of

DESIGNS = [draw(seed) for seed in range(600)]


def studies(count, wanted):
    found = [Study(each) for each in [d for d in DESIGNS if d.samples < 600 and wanted(d)][:count]]
    assert len(found) == count
    return found


def test_the_designs_span_their_ranges():
    table = pd.DataFrame(DESIGNS)
    levels, shares = (table[name].explode().dropna() for name in ("levels", "shares"))
    assert levels.min() == 2
    assert 180 < levels.max() <= 200
    assert min((shares == 1).mean(), shares.between(0.85, 0.95).mean()) > 0.15
    assert table["rate"].min() < 0.012
    assert table[["activation", "dependence", "given"]].nunique().tolist() == [5, 5, 4]
    assert set(table.dropna(subset="noisier")["activation"]) == {"normal", "t3"}


def test_groups_have_their_levels_shares_and_nesting():
    for study in studies(40, lambda design: design.levels and not design.strays):
        design = study.design
        assert tuple(len(set(group)) for group in study.groups) == design.levels
        assert design.shares[0] < 1 or share_of(study, study.groups[0]) == 1
        assert not design.nested or len(set(zip(*study.groups, strict=True))) == max(design.levels)


def test_copies_are_exact_and_series_drift():
    for study in studies(5, lambda design: design.dependence == "copies"):
        assert len(np.unique(np.c_[study.values(), study.unit], axis=0)) < study.design.samples
    for study in studies(3, lambda design: design.memory and not design.levels):
        values = study.values()
        assert np.corrcoef(values[1:].ravel(), values[:-1].ravel())[0, 1] > 0.1


def test_the_oracle_has_its_level_and_its_power():
    runs = [
        [oracle.finds(study.values(effect, run)).any() for effect in (0, oracle.effect)]
        for study in studies(40, lambda design: design.neurons < 50)
        if (oracle := oracle_of(study))
        for run in range(15)
    ]
    assert np.mean(runs, axis=0) == pytest.approx([0.05, 0.9], abs=0.04)


@pytest.mark.filterwarnings("ignore")
def test_a_run_is_reported_and_its_data_can_be_rebuilt(capsys):
    seeds = [study.design.seed for study in studies(4, lambda design: True)]
    random_designs.report(
        pd.DataFrame([random_designs.run(seed)[0] for seed in seeds]), ["detected", "encoded"]
    )
    printed = capsys.readouterr().out
    assert "Worst cell" in printed
    assert "Seed" not in printed
    assert np.array_equal(*(rebuild(seeds[0])[0]["l"].values for _ in range(2)))
