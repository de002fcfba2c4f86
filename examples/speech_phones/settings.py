"""The settings of the phone network's training."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """How the network is trained. Detectors emerge only under an L2 penalty in the loss."""

    steps: int = 4000
    seed: int = 0
    batch: int = 256
    learning_rate: float = 1e-3
    l2: float = 1e-3
    width: int = 1024
    augment: bool = True
