"""How much padding has been tried, so that only more of it needs a trial."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch


class Amounts:
    """Says when a signal shows much more padding than was tried, or shows it on another side."""

    def __init__(self) -> None:
        self._tried: dict[tuple[Any, ...], int] = {}

    def items_to_try(self, masks: Mapping[Any, torch.Tensor]) -> list[int]:
        """The items that would show something new. They then count as tried."""
        chosen = []
        for index, (key, mask) in enumerate(masks.items()):
            real = mask.numpy().reshape(len(mask), -1)  # NumPy is quicker with small arrays
            lengths = real.sum(1)
            missing = (real.shape[1] - lengths) * (lengths > 0)
            sides = {"right": missing * real[:, 0], "left": missing * ~real[:, 0]}
            for other, rival in islice(masks.items(), index):
                if rival.shape == mask.shape:
                    differs = rival.numpy().reshape(real.shape) != real
                    sides[other] = differs.any(1) & (lengths > 0)
            for side, amounts in sides.items():
                # One missing position does not yet tell a stride from a shorter output.
                tried = self._tried.get((key, side), 0)
                if (most := int(amounts.max())) > (4 * tried if tried > 1 else tried):
                    self._tried[key, side] = most
                    chosen.append(int(amounts.argmax()))
        return list(dict.fromkeys(chosen))
