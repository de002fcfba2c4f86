"""What is known of a batch as it runs, and what its pass is to learn."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch

from ncd.capture.batches import Batch
from ncd.capture.checks.trials import Sketches, Trial
from ncd.capture.outputs import Path
from ncd.capture.padding.signals import Signal
from ncd.capture.reading.layouts import Items
from ncd.capture.trace.tracer import Tracer


@dataclass
class Lesson:
    """What a traced pass is compared with.

    Attributes:
        input_axes: Where the inputs have their items.
        anew: Whether each layer's axes are to be settled, or are known.
        trials: Some of the batch's items, run otherwise.
        twins: One item twice at the same shapes, with all but its own values changed.
        ends: One item as it is, with another start, and with another end.
        repeats: Two passes in a row on the same inputs.
        may_be_time_major: Whether nothing shows if the first axis holds the items or the second.
    """

    input_axes: Mapping[Path, int]
    anew: bool = False
    trials: list[Trial] = field(default_factory=list)
    twins: list[Trial] = field(default_factory=list)
    ends: list[Trial] = field(default_factory=list)
    repeats: list[Sketches] = field(default_factory=list)
    may_be_time_major: bool = False
    tracer: Tracer = field(default_factory=Tracer)


@dataclass
class Pass:
    """One batch's pass.

    Attributes:
        shapes: Those of its inputs; None if these do not determine the layers' shapes.
        masks: The signals that show padding, with their real positions.
        stops: Whether it ends after the last layer.
        repeatable: Whether it runs on a copy of the inputs, so that it can be run again.
    """

    batch: Batch
    items: Items
    shapes: Hashable
    masks: dict[Signal, torch.Tensor]
    stops: bool = False
    repeatable: bool = True
    lesson: Lesson | None = None
