"""What two recorded groups add to the time of `dissect`: `python -m benchmarks.groups`."""

import time
import warnings

import numpy as np
import pandas as pd
import typer

import ncd

SHAPES = ((2000, 256), (20_000, 1024), (100_000, 1024))


def main(rounds: int = 5) -> None:
    """Both groups go with the concepts, and cross each other. A ratio is the rounds' median."""
    warnings.simplefilter("ignore", ncd.NcdWarning)
    rows = []
    for samples, neurons in SHAPES:
        made = ncd.testing.simulate(samples=samples, units=neurons, classes=30, concepts=6)
        values, labels = {"x": made.acts["layer0"].values}, made.acts.codes
        random = np.random.default_rng(0)
        flags = {f"flag{k}": random.random(samples) < 0.3 for k in range(6)}
        lean = flags["flag0"] + made.concepts.matrix[labels, 0]
        groups = {
            name: (random.random(samples) * count + lean).astype(int)
            for name, count in (("site", 6), ("speaker", 60))
        }
        both = [
            ncd.from_arrays(values, labels, classes=made.acts.classes, groups=own | flags)
            for own in ({}, groups)
        ]
        traits = [
            ncd.from_arrays(values, labels, classes=made.acts.classes, groups=own)
            for own in ({}, groups)
        ]
        for kind, pair, concepts in (
            ("traits", traits, made.concepts),
            ("annotations", both, [*flags]),
        ):
            times = np.array([[_timed(acts, concepts) for acts in pair] for _ in range(rounds + 1)])
            seconds, ratio = np.median(times[1:, 0]), np.median(times[1:, 1] / times[1:, 0])
            rows.append((kind, samples, neurons, seconds, ratio))
    columns = ["concepts", "samples", "neurons", "seconds without", "ratio with"]
    print(pd.DataFrame(rows, columns=columns).round(2).to_string(index=False))


def _timed(acts: ncd.Activations, concepts: object) -> float:
    start = time.perf_counter()
    ncd.dissect(acts, concepts)
    return time.perf_counter() - start


if __name__ == "__main__":
    typer.run(main)
