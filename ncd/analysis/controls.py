"""The shuffled-label control, and the table in which controls are reported."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
import pandas as pd

from ncd.analysis.chance import beside_chance
from ncd.analysis.detectors import choices
from ncd.analysis.dissection import Dissection
from ncd.analysis.parts import Parts
from ncd.core.checks import whole_number
from ncd.core.progress import progress_bar
from ncd.store.activations import Activations


def shuffled_control(
    dissection: Dissection,
    acts: Activations,
    *,
    repeats: int = 39,
    seed: int = 0,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Count the detectors that sampling noise alone gives, by shuffling the samples' labels.

    Class sizes, scales and thresholds stay as in the dissection, so rare classes stay rare.

    Returns:
        Per `layer` and `family`: the real `detectors`, the mean `control` count, its 95% band
        from `control_low` to `control_high`, and the `p_value` of the real count.
    """
    parts = Parts(dissection, acts, executor)
    parts.require_reference()
    repeats, seed = whole_number("repeats", repeats, 1), whole_number("seed", seed, 0)
    random, everyone = np.random.default_rng(seed), np.arange(len(acts))
    draws = ([(everyone, random.permutation(parts.codes))] for _ in range(repeats))
    scoring, layers = parts.scoring, list(dissection.layers)
    found = np.zeros((repeats, len(layers), len(scoring.families)), int)
    done = 0
    with progress_bar("Shuffling labels", repeats, "repeats") as bar:
        for counts, slabs in parts.reduce_draws(draws):
            for slab in slabs:
                for part in range(len(counts)):
                    scores = scoring.scores(parts.statistics(slab, part, counts), scoring.usable)
                    chosen = choices(
                        scores, scoring.families.values(), parts.thresholds[slab.layer]
                    )
                    found[done + part, layers.index(slab.layer)] += np.count_nonzero(chosen, axis=1)
            done += len(counts)
            bar.update(len(counts))
    settings = {"control": "shuffled labels", "repeats": repeats, "seed": seed}
    return control_table(dissection, found.reshape(repeats, -1), settings)


def control_table(
    dissection: Dissection, found: np.ndarray, settings: dict[str, Any]
) -> pd.DataFrame:
    """Set the real counts beside a control's, which are `repeat × row of the summary`."""
    table = dissection.summary()[["layer", "family", "detectors"]].copy()
    counts = np.vstack([table["detectors"], found])
    for name, values in beside_chance(counts, counts).items():
        table[name.replace("chance", "control")] = values
    table.attrs = dict(settings.items())
    return table
