"""Where the dense layers meet `ncd`: each frame becomes a sample."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import torch

import ncd

from .language import SILENCE
from .run import Run
from .utterances import Utterance


def record_frames(
    run: Run, utterances: Iterable[Utterance], lowest: int = SILENCE + 1
) -> ncd.Activations:
    """The dense layers on the aligned frames of the classes from `lowest` up: the phones."""

    def batches() -> Iterator[tuple[torch.Tensor, np.ndarray]]:
        for utterance in utterances:
            wanted = utterance.labels >= lowest
            labels = utterance.labels[wanted] - lowest
            for rows in run.network.dense_inputs(utterance.features, wanted):
                yield rows, labels[: len(rows)]
                labels = labels[len(rows) :]

    network = run.network
    return ncd.record(
        network.dense, batches(), network.layers, classes=run.language.classes[lowest:]
    )


def record_unaligned(run: Run, utterances: Iterable[Utterance]) -> ncd.Activations:
    """The dense layers on every frame, from the audio alone."""
    batches = (
        (rows, None)
        for each in utterances
        for rows in run.network.dense_inputs(each.features, np.ones(len(each.features), bool))
    )
    return ncd.record(run.network.dense, batches, run.network.layers)
