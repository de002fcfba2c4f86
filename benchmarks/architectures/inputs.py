"""Made-up items, and the batches that pad them."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

Inputs = dict[str, torch.Tensor]
Batches = list[list[Inputs]]

VOCABULARY, PAD = 50, 1
# The first batch has as many items as tokens, and the second as many as there are heads.
LENGTHS = ((7, 4, 5, 7, 6, 4, 5), (5, 9, 7))
EQUAL_LENGTHS = ((7,) * 7, (9,) * 3)
# The encoder's mask has the shape of the decoder's in the first batch, but other contents.
TARGET_LENGTHS = ((4, 7, 6, 5, 7, 5, 4), (6, 4, 5))


def text(prefix: str = "", lengths: Sequence[Sequence[int]] = LENGTHS) -> Batches:
    """Token ids, none of them special."""
    return [
        [
            {
                f"{prefix}input_ids": torch.randint(3, VOCABULARY, (length,)),
                f"{prefix}attention_mask": torch.ones(length, dtype=torch.long),
            }
            for length in batch
        ]
        for batch in lengths
    ]


def waves(padded: bool) -> Batches:
    """Waveforms of as many frames as the texts have tokens. Only padded ones have a mask."""

    def wave(frames: int) -> Inputs:
        values = torch.randn(10 * frames + 17)
        mask = {"attention_mask": torch.ones_like(values, dtype=torch.long)} if padded else {}
        return {"input_values": values, **mask}

    return [list(map(wave, batch)) for batch in (LENGTHS if padded else EQUAL_LENGTHS)]


def spectra(bins: int, padded: bool) -> Batches:
    """Frames of filter banks, two for each token of the texts."""
    return [
        [
            {
                "input_features": torch.randn(2 * length, bins),
                "attention_mask": torch.ones(2 * length, dtype=torch.long),
            }
            for length in batch
        ]
        for batch in (LENGTHS if padded else EQUAL_LENGTHS)
    ]


def fixed(shape: Sequence[int], sizes: Sequence[int], key: str = "pixel_values") -> Batches:
    """Items of one shape, in batches of the given sizes."""
    return [[{key: torch.randn(*shape)} for _ in range(size)] for size in sizes]


def joined(first: Batches, second: Batches) -> Batches:
    """Items that have the inputs of both."""
    return [[a | b for a, b in zip(*pair, strict=True)] for pair in zip(first, second, strict=True)]


def with_targets(sources: Batches) -> Batches:
    """Add a decoder's inputs."""
    return joined(sources, text("decoder_", TARGET_LENGTHS))


def collate(items: Sequence[Inputs], side: str = "right") -> Inputs:
    """Stack items, padded to the longest."""
    return {
        key: pad_sequence(
            [item[key] for item in items],
            batch_first=True,
            padding_value=PAD if key.endswith("input_ids") else 0,
            padding_side=side,
        )
        for key in items[0]
    }
