"""The untrained control: what the architecture finds before it has learnt anything."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from ncd.analysis.controls import control_table, detector_counts
from ncd.analysis.dissection import Dissection, require_dissection
from ncd.capture.loading.seeding import seeded
from ncd.capture.model import Runner
from ncd.capture.record import record
from ncd.core.checks import MAX_DRAWS, whole_number
from ncd.core.errors import NcdError

_DERIVED = re.compile(r"parametrizations\.|weight_(g|v|orig)$")


def untrained_control(
    model: nn.Module | Callable[[], nn.Module],
    batches: Iterable[Any],
    dissection: Dissection,
    *,
    repeats: int = 3,
    seed: int = 0,
    **recording: Any,
) -> pd.DataFrame:
    """Count the detectors that the same architecture has with fresh random weights.

    Args:
        model: The trained model, of which a copy is initialised anew; or a function that builds
            an untrained one, which is the way to get a model's own initialisation scheme.
        batches: The batches that were dissected.
        dissection: Gives the layers, views, classes, score, scale and thresholds.
        repeats: How many initialisations to try.
        seed: Seeds them. Torch's own random state is left as it was.
        **recording: Further arguments of `ncd.record`, such as `forward`, or a `view` of your own.

    Returns:
        Per `layer` and `family`: the real `detectors`, the mean `control` count, and its range
        from `control_low` to `control_high`.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Sigmoid())
        >>> loud = torch.arange(60) % 2
        >>> batches = [(torch.eye(2)[loud], {"loud": loud.bool()})]
        >>> found = ncd.dissect(ncd.record(model, batches, "1"), ["loud"])
        >>> list(ncd.untrained_control(model, batches, found))
        ['layer', 'family', 'detectors', 'control', 'control_low', 'control_high']
    """
    require_dissection(dissection)
    repeats, seed = whole_number("repeats", repeats, 1, MAX_DRAWS), whole_number("seed", seed, 0)
    made = dissection.provenance
    if made.bases:
        raise NcdError(
            "These are features of a basis, which means nothing in a model with other weights. "
            "Record an untrained model, fit a basis to it in the same way, and dissect that."
        )
    options: dict[str, Any] = {
        "classes": made.classes,
        "groups": made.groups,
        "annotations": made.annotations,
        "view": made.views or None,
        "check_rows": made.check_rows is not False,
    }
    batches = list(batches) if isinstance(batches, Iterator) else batches
    found = []
    for draw in np.random.SeedSequence(seed).generate_state(repeats):
        with _seeded_devices(model, int(draw)):
            fresh = _initialised(model) if isinstance(model, nn.Module) else model()
            acts = record(fresh, batches, list(dissection.layers), **(options | recording))
        if acts.provenance.weights == made.weights:
            raise NcdError(
                "Initialising the model anew leaves its weights as they were, so it has no "
                "untrained control."
                if isinstance(model, nn.Module)
                else "The function passed as `model` gave the trained model. It must build one "
                "with random weights, without loading a checkpoint."
            )
        found.append(detector_counts(dissection, acts))
        del acts  # or the budget would have to hold two
    counts = np.array(found)
    columns = {
        "control": counts.mean(0),
        "control_low": counts.min(0),
        "control_high": counts.max(0),
    }
    settings = {"control": "untrained model", "repeats": repeats, "seed": seed}
    return control_table(dissection, columns, settings)


@contextmanager
def _seeded_devices(model: Any, seed: int) -> Iterator[None]:
    """Seed the CPU and the GPUs that are in use, without starting any other."""
    tensors = model.parameters() if isinstance(model, nn.Module) else ()
    devices = {each.device.index for each in tensors if each.is_cuda}
    if torch.cuda.is_initialized():
        devices.add(torch.cuda.current_device())
    with seeded(seed), torch.random.fork_rng(sorted(devices)):
        for index in devices:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


def _initialised(model: nn.Module) -> nn.Module:
    """A copy in which no parameter keeps its trained value."""
    plain = Runner(model, None).model
    for name, parameter in plain.named_parameters():
        if not parameter.is_floating_point() or _DERIVED.search(name):
            raise NcdError(
                f"{name} is quantised or reparametrised, so it cannot be initialised anew. "
                "Pass a function that builds an untrained model."
            )
    fresh = copy.deepcopy(plain)
    with torch.no_grad():
        # What no module knows how to reset, such as a class token, keeps this common default.
        for name, parameter in fresh.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.02)
            else:
                parameter.fill_(0 if "bias" in name.rpartition(".")[2] else 1)
        for module in reversed(list(fresh.modules())):  # parents may reset their children's
            for name in ("reset_parameters", "_reset_parameters"):
                if callable(reset := getattr(module, name, None)):
                    reset()
    return fresh
