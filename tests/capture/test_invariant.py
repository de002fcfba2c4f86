"""An item's rows are those that it gets when it runs alone, unpadded, or else ncd refuses."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import Phase, event, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import ncd

# A fold names the axes before the units. Time is cut into n windows of w steps, and b is the batch.
# So "bn w" has windows, crops or frames on the batch's axis, and "nwb" is a flat list of tokens.
# Each is listed with the layers that can run on it.
ANY_LAYER = ["linear", "pointwise", "conv", "gru", "attention"]
FOLDS = {
    "b nw": ANY_LAYER,
    "nw b": ["linear", "gru", "attention"],
    "bn w": ANY_LAYER,
    "nb w": ANY_LAYER,
    "bw n": ANY_LAYER,
    "bnw": ["linear"],
    "nwb": ["linear"],
    "b n w": ["linear", "pointwise", "conv"],
}
WIDTHS = [2, 4, 6]
HEADS = 2


@dataclass
class Step:
    layer: str
    fold: str
    width: int
    units: str  # where the activation sees them: last, second, heads_last or heads_second
    time: str  # kept, flipped or rolled
    masked: bool
    habit: str | None  # sorting, statistics or dropout

    @property
    def in_order(self):
        return self.time == "kept" and self.fold != "bw n"

    @property
    def ignores_right_padding(self):
        if self.layer in ("linear", "pointwise"):
            return True
        return self.time == "kept" and (self.masked or self.layer == "gru")


@dataclass
class Case:
    steps: list[Step]  # the last one's activation is recorded
    width: int
    window: int
    lengths: list[list[int]]  # by batch and item
    ids: bool
    signal: str | None
    side: str
    view: str

    @property
    def plain(self):
        """Whether there is no excuse for a refusal."""
        if any(step.habit for step in self.steps):
            return False
        if all(len(set(batch)) == 1 for batch in self.lengths):
            return self.view != "positions" or self.steps[-1].in_order
        return (
            self.side == "right"
            and self.signal != "lengths"
            and self.steps[-1].in_order
            and all(step.ignores_right_padding for step in self.steps)
        )


def random_step(rng):
    fold = rng.choice(list(FOLDS))
    return Step(
        layer=rng.choice(FOLDS[fold]),
        fold=fold,
        width=rng.choice(WIDTHS),
        units=rng.choice(["last", "last", "second", "heads_last", "heads_second"]),
        time=rng.choice(["kept"] * 4 + ["flipped", "rolled"]),
        masked=rng.random() < 0.6,
        habit=rng.choice([None] * 21 + ["sorting", "statistics", "dropout"]),
    )


@st.composite
def cases(draw):
    # Hypothesis's own draws come in families of near copies, which leave whole kinds untried.
    rng = draw(st.randoms(use_true_random=True))
    signal = rng.choice(["attention_mask", "mask", "by_position", "lengths", "padding_idx", None])
    window = rng.choice([2, 3])
    lengths = []
    for size in rng.choices([1, 2, 3, 4, 6], k=rng.choice([2, 3])):
        batch = rng.choices([window, 2 * window, 3 * window], k=size)
        lengths.append(batch if signal and rng.random() < 0.7 else batch[:1] * size)
    return Case(
        steps=[random_step(rng) for _ in range(rng.choice([1, 1, 2, 3]))],
        width=rng.choice(WIDTHS),
        window=window,
        lengths=lengths,
        ids=signal == "padding_idx" or rng.random() < 0.3,
        signal=signal,
        # Lengths cannot say that the padding is on the left.
        side="left" if signal != "lengths" and rng.random() < 0.25 else "right",
        view=rng.choice(["mean", "max", "positions"]),
    )


class Block(nn.Module):
    """Runs a step in its own layout, and returns the activation as items × time × units."""

    def __init__(self, step, width, window):
        super().__init__()
        self.step, self.window = step, window
        batch_first = step.fold != "nw b"
        if step.layer in ("pointwise", "conv"):
            conv = nn.Conv2d if step.fold == "b n w" else nn.Conv1d
            self.layer = conv(width, step.width, 3 if step.layer == "conv" else 1, padding="same")
        elif step.layer == "gru":
            self.layer = nn.GRU(width, step.width, batch_first=batch_first)
        else:
            self.layer = nn.Linear(width, step.width)
        if step.layer == "attention":
            self.attention = nn.MultiheadAttention(step.width, HEADS, batch_first=batch_first)
        self.act = nn.Tanh()

    def forward(self, x, real):
        step, real = self.step, real[..., None]
        if step.habit == "statistics":
            x = x - x.mean((0, 1))
        elif step.habit == "dropout":
            # Gaussian, since two draws of a few zeros and ones can be the same.
            x = x * (1 + torch.randn_like(x))
        elif step.habit == "sorting":
            order = x.sum((1, 2)).argsort()
            x, real = x[order], real[order]
        sizes = {"b": len(x), "n": x.shape[1] // self.window, "w": self.window}
        x, real = (self.fold(self.turn(each, 1), sizes) for each in (x, real))
        x = self.turn(self.unfold(self.activate(self.transform(x, real)), sizes), -1)
        return x[order.argsort()] if step.habit == "sorting" else x

    def turn(self, x, shift):
        if self.step.time == "kept":
            return x
        return x.flip(1) if self.step.time == "flipped" else x.roll(shift, 1)

    def fold(self, x, sizes):
        groups = self.step.fold.split()
        x = x.reshape(*sizes.values(), -1).permute(*map("bnw".index, "".join(groups)), 3)
        return x.reshape(*(math.prod(sizes[axis] for axis in group) for group in groups), -1)

    def unfold(self, x, sizes):
        axes = self.step.fold.replace(" ", "")
        x = x.reshape(*(sizes[axis] for axis in axes), -1)
        return x.permute(*map(axes.index, "bnw"), 3).flatten(1, 2)

    def transform(self, x, real):
        step = self.step
        if step.layer in ("pointwise", "conv"):
            return self.layer((x * real if step.masked else x).movedim(-1, 1)).movedim(1, -1)
        if step.layer == "gru":
            return self.layer(x)[0]
        x = self.layer(x)
        if step.layer == "linear":
            return x
        keys = real[..., 0] if self.attention.batch_first else real[..., 0].T
        # A window of nothing but padding would give NaN if all its keys were hidden.
        hidden = ~keys & keys.any(1, keepdim=True) if step.masked else None
        return x + self.attention(x, x, x, key_padding_mask=hidden)[0]

    def activate(self, x):
        if self.step.units == "last":
            return self.act(x)
        if self.step.units == "second":
            return self.act(x.movedim(-1, 1)).movedim(1, -1)
        x = x.unflatten(-1, (HEADS, -1))
        if self.step.units == "heads_last":
            return self.act(x).flatten(-2)
        return self.act(x.movedim(-2, 1)).movedim(1, -2).flatten(-2)


class Chain(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        padding_idx = 0 if case.signal == "padding_idx" else None
        self.embed = nn.Embedding(50, case.width, padding_idx) if case.ids else nn.Identity()
        widths = [case.width, *(step.width for step in case.steps)]
        self.blocks = nn.ModuleList(
            Block(step, width, case.window) for step, width in zip(case.steps, widths, strict=False)
        )

    def forward(self, x, second=None, *, attention_mask=None, mask=None, lengths=None):
        if masks := [each for each in (second, attention_mask, mask) if each is not None]:
            real = masks[0].bool()
        elif lengths is not None:
            real = torch.arange(x.shape[1]) < lengths[:, None]
        elif self.case.signal == "padding_idx":
            real = x != 0
        else:
            real = torch.ones(x.shape[:2], dtype=torch.bool)
        x = self.embed(x)
        for block in self.blocks:
            x = block(x, real)
        return (x * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def collate(case, items):
    def pad(rows, value=0):
        return pad_sequence(rows, batch_first=True, padding_value=value, padding_side=case.side)

    x, mask = pad(items), pad([torch.ones(len(item), dtype=torch.long) for item in items])
    inputs = {
        "attention_mask": {"x": x, "attention_mask": mask},
        "mask": {"x": x, "mask": mask.bool()},
        "by_position": (x, mask),
        "lengths": {"x": x, "lengths": mask.sum(1)},
    }.get(case.signal, x)
    if case.view == "positions":
        return inputs, pad([torch.arange(len(item)) + 1 for item in items], -100)
    return inputs, torch.arange(len(items)) % 2


def rows_alone(model, item, view):
    got = []
    hook = model.blocks[-1].register_forward_hook(lambda *call: got.append(call[-1][0]))
    with hook, torch.no_grad():
        model(item[None])
    if view == "positions":
        return got[0]
    return (torch.mean if view == "mean" else torch.amax)(got[0], 0, keepdim=True)


@pytest.mark.filterwarnings("ignore::ncd.NcdWarning")
@settings(max_examples=150, phases=[Phase.generate])  # a seed cannot be shrunk
@given(cases())
def test_rows_are_right_or_refused(case):
    torch.manual_seed(0)
    model = Chain(case).eval()
    groups = [
        [torch.randint(1, 50, (n,)) if case.ids else torch.randn(n, case.width) for n in lengths]
        for lengths in case.lengths
    ]
    items = [item for group in groups for item in group]
    expected = torch.cat([rows_alone(model, item, case.view) for item in items])
    layer = f"blocks.{len(case.steps) - 1}.act"
    try:
        acts = ncd.record(model, [collate(case, group) for group in groups], layer, view=case.view)
    except ncd.NcdError:
        if case.plain:
            raise
        event("refused")
        return
    event("recorded, as it must be" if case.plain else "recorded, though it need not be")
    np.testing.assert_allclose(acts[layer].values, expected, atol=1e-4, strict=True)
    if case.view == "positions":
        labels = [str(position + 1) for item in items for position in range(len(item))]
        assert acts.samples["label"].tolist() == labels
