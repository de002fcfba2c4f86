"""The settings of the phone network's training."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ncd

CNN = "cnn"
DEFAULT_ENCODER = "openai/whisper-base"


@dataclass(frozen=True)
class Settings:
    """How the network is trained. Detectors emerge only under an L2 penalty in the loss.

    `augment` is for the papers' CNN alone, and `layers` and `minutes` are for an encoder.
    """

    steps: int = 4000
    seed: int = 0
    batch: int = 256
    learning_rate: float = 1e-3
    l2: float = 1e-3
    width: int = 1024
    augment: bool = True
    encoder: str = CNN
    layers: tuple[int, ...] = ()
    minutes: float = 60

    @classmethod
    def of(cls, encoder: str, **given: Any) -> Settings:
        """The defaults for an encoder or for `cnn`, but for what is given and not None."""
        cnn = encoder.lower() == CNN
        given = {key: value for key, value in given.items() if value is not None}
        if wrong := [
            key for key in (("layers", "minutes") if cnn else ("augment",)) if given.get(key)
        ]:
            raise ncd.NcdError(
                f"--{wrong[0].replace('layers', 'layer')} does not go with --encoder {encoder}."
            )
        usual = cls() if cnn else cls(steps=1200, l2=3e-3, augment=False, encoder=encoder)
        return replace(usual, **given)
