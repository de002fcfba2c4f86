"""`ablate` on the last stage of ResNet-50, against whole passes under a hook."""

import time
import warnings
from collections.abc import Iterator

import numpy as np
import torch

import ncd
from benchmarks.timing import Row, Setup

_LAYER = "resnet.encoder.stages.3"
_CLASSES, _CONCEPTS, _DRAWS, _TIMED_PASSES = 16, 4, 39, 2


def run(setup: Setup) -> Iterator[Row]:
    """The loop makes one pass for the detectors and one per random set, and tries no concepts.

    Its time is scaled up from a few passes. The weights are random, which changes no timing.
    """
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    # The default configuration is that of microsoft/resnet-50.
    model = (
        ResNetForImageClassification(ResNetConfig(id2label={k: str(k) for k in range(_CLASSES)}))
        .eval()
        .to(setup.device)
    )
    labels = torch.arange(_CLASSES * max(1, round(2 * setup.size))) % _CLASSES
    images = torch.randn(_CLASSES, 3, 224, 224)[labels] + torch.randn(len(labels), 3, 224, 224) / 9
    batches = list(zip(images.split(8), labels.split(8), strict=True))
    random = np.random.default_rng(0)
    sets = {f"trait {k}": random.permutation(_CLASSES)[:6].tolist() for k in range(_CONCEPTS)}
    acts = ncd.record(model, batches, _LAYER)
    found = ncd.dissect(acts, ncd.Concepts.from_sets(sets, range(_CLASSES)), min_count=1)
    rows = found.detectors.query("concept == 'trait 0' and sign == 1")
    units = torch.tensor(rows["unit"].tolist(), device=setup.device)

    @torch.no_grad()
    def whole_pass() -> None:
        stage = model.get_submodule(_LAYER)
        with stage.register_forward_hook(lambda _m, _a, output: output.index_fill(1, units, 0)):
            for x, y in batches:
                (model(x.to(setup.device)).logits.argmax(1).cpu() == y).sum()

    for concepts in (["trait 0"], list(sets)):
        started = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=ncd.NcdWarning):  # it only guesses
            table = ncd.ablate(model, batches, found, concepts=concepts, draws=_DRAWS)
        own, started = time.perf_counter() - started, time.perf_counter()
        assert table.attrs["replayed"]
        for _ in range(_TIMED_PASSES):
            whole_pass()
        passes = 2 + len(table) * (_DRAWS + 1)
        loop = (time.perf_counter() - started) / _TIMED_PASSES * passes
        work = f"ablate {len(table) // 2} signed concepts in ResNet-50, {len(labels)} images"
        yield {"work": work, "rival": "ncd", "seconds": own, "ratio": 1.0}
        rival = f"{passes} whole passes, scaled from {_TIMED_PASSES}"
        yield {"work": work, "rival": rival, "seconds": loop, "ratio": loop / own}
