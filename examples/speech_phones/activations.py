"""Where speech meets `ncd`: frames become labelled samples of the dense layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import torch

import ncd

from .features import Utterance
from .language import SILENCE
from .network import LAYERS
from .run import Run


def record_phones(run: Run, utterances: Iterable[Utterance]) -> ncd.Activations:
    """FC1 to FC3 on the frames of phones, labelled by the rows of the trait table."""

    def batches() -> Iterator[tuple[torch.Tensor, np.ndarray]]:
        for utterance in utterances:
            wanted = utterance.labels > SILENCE
            labels = utterance.labels[wanted] - 1
            for rows in run.network.dense_inputs(utterance.features, wanted):
                yield rows, labels[: len(rows)]
                labels = labels[len(rows) :]

    phones = run.language.classes[1:]
    acts = ncd.record(run.network.dense, batches(), LAYERS, classes=phones)
    return acts.relabel(run.language.merges)


def every_frame(run: Run, utterance: Utterance) -> tuple[ncd.Activations, np.ndarray]:
    """FC1 to FC3 on all frames, without any alignment, and whether each frame is speech."""
    outputs: dict[str, list[torch.Tensor]] = {name: [] for name in (*LAYERS, "output")}
    with torch.no_grad():
        for rows in run.network.dense_inputs(utterance.features, np.ones_like(utterance.audible)):
            for name, layer in run.network.dense.named_children():
                rows = layer(rows)
                if name in outputs:
                    outputs[name].append(rows.cpu())
    arrays = {name: torch.cat(chunks).numpy() for name, chunks in outputs.items()}
    likeliest = arrays.pop("output").argmax(axis=1)
    acts = ncd.from_arrays(arrays, likeliest, classes=run.language.classes)
    return acts, (likeliest != SILENCE) & utterance.audible
