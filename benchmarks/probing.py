"""`probe` against scikit-learn's logistic regression, and its neurons against NeuroX's."""

import contextlib
import io
import sys
import time
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any
from unittest.mock import Mock, patch

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import ncd
from benchmarks import data
from benchmarks.timing import Row, Setup

_FOLDS, _CONCEPTS, _FACTORS = 5, 11, 256
_SIZES = [1, 2, 4, 8, 16, 32, 64, 128, 256]


def layer(samples: int, units: int) -> tuple[np.ndarray, np.ndarray]:
    """Correlated, rectified and heavy-tailed units; and concepts in 50% down to 3% of samples."""
    random = np.random.default_rng(0)
    concepts = random.random((samples, _CONCEPTS)) < np.geomspace(0.5, 0.03, _CONCEPTS)
    # As in trained networks, the variance of the nth factor falls about as 1 / n.
    mixing = (
        random.standard_normal((_FACTORS, units)) / np.sqrt(np.arange(1, _FACTORS + 1))[:, None]
    )
    effects = random.normal(0, 0.2, (_CONCEPTS, _FACTORS))
    values = np.empty((samples, units), np.float32)
    for start in range(0, samples, 4096):
        own = concepts[start : start + 4096]
        factors = random.standard_normal((len(own), _FACTORS)) + own @ effects
        inputs = factors.astype(np.float32) @ mixing.astype(np.float32)
        inputs += random.standard_normal(inputs.shape, np.float32) - 1
        values[start : start + 4096] = np.maximum(inputs, 0) * random.lognormal(
            0, 0.5, (len(own), 1)
        )
    return values, concepts


def run(setup: Setup) -> Iterator[Row]:
    """Each rival runs once. The peer fits one fold of three concepts, and its time is scaled."""
    values, concepts = layer(setup.samples(data.SAMPLES), 3072)
    batches = [(each, np.zeros(len(each), int)) for each in np.array_split(values, 40)]
    acts, work = data.record(batches, setup.folder / "probing.zarr", 1), "probe, 11 concepts"
    names = [f"{index:02}" for index in range(_CONCEPTS)]
    ncd.probe(ncd.from_arrays({"a": values[:400, :8]}), ncd.Annotations(concepts[:400]))  # imports
    started = time.perf_counter()
    probes = ncd.probe(acts, ncd.Annotations(concepts, names, on="sample"), folds=_FOLDS)
    ours = time.perf_counter() - started
    scores = probes.summary("layer")["score"]
    # The peer's time and score change with how common a concept is.
    peers = {i: _logistic(values, concepts[:, i]) for i in (0, _CONCEPTS // 2, _CONCEPTS - 1)}
    seconds, _, steps = np.mean(list(peers.values()), axis=0)
    fits = _FOLDS * _CONCEPTS
    peer = f"scikit-learn in RAM: {fits} × the mean of {len(peers)} fits ({steps:.0f} steps)"
    for rival, own in (("ncd from disk, all sizes", ours), (peer, fits * seconds)):
        yield {"work": work, "rival": rival, "seconds": own, "ratio": own / ours}
    for index, (_, theirs, _) in peers.items():
        work = f"a concept in {concepts[:, index].mean():.0%} of samples"
        for rival, score in (("ncd", scores[index]), ("scikit-learn", theirs)):
            yield {"work": work, "rival": rival, "auroc": score}
    if find_spec("neurox"):
        values, concepts = layer(setup.samples(10_000), 768)
        yield from against_neurox(values, concepts[:, ::5])
    else:
        print("NeuroX is left out. Install it with: pip install --no-deps neurox")


def against_neurox(values: np.ndarray, concepts: np.ndarray) -> Iterator[Row]:
    """Both choose neurons on the same samples. One logistic regression judges both choices."""
    cut, scores = len(values) * 4 // 5, []
    values = (values - values[:cut].mean(axis=0)) / values[:cut].std(axis=0)
    acts = ncd.from_arrays({"layer": values[:cut]})
    probes = ncd.probe(acts, ncd.Annotations(concepts[:cut]), sizes=_SIZES)
    for index, concept in enumerate(concepts.T):
        ours = probes.best_neurons("layer", str(index), _SIZES[-1])
        rankings = ours, _neurox(values[:cut], concept[:cut])
        scores.append([[_logistic(values[:, r[:k]], concept)[1] for r in rankings] for k in _SIZES])
    for size, both in zip(_SIZES, np.mean(scores, axis=0), strict=True):
        for rival, score in zip(("ncd", "NeuroX"), both, strict=True):
            yield {"work": f"best {size} of {values.shape[1]:,}", "rival": rival, "auroc": score}


def _logistic(values: np.ndarray, concept: np.ndarray) -> tuple[float, float, int]:
    """With its defaults, on the first four fifths: the seconds, held-out AUROC and steps."""
    cut, started = len(values) * 4 // 5, time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = LogisticRegression().fit(values[:cut], concept[:cut])
    score = roc_auc_score(concept[cut:], model.decision_function(values[cut:]))
    return time.perf_counter() - started, score, int(model.n_iter_[0])


def _neurox(values: np.ndarray, concept: np.ndarray) -> Any:
    """Its elastic-net probe with the penalties of its tutorial, and its ordering at full detail."""
    # It imports imbalanced-learn for a function that is not used here.
    with patch.dict(sys.modules, {"imblearn": Mock(), "imblearn.under_sampling": Mock()}):
        from neurox.interpretation import linear_probe
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        probe = linear_probe.train_logistic_regression_probe(
            values, concept.astype(np.int64), lambda_l1=0.001, lambda_l2=0.001
        )
        return linear_probe.get_neuron_ordering(probe, {"no": 0, "yes": 1}, search_stride=1000)[0]
