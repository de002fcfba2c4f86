"""Annotations that are recorded beside the activations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ncd
from ncd.store.masks import Mask

NAMES = ["sky", "tree", "road", "car", "dog"]
RNG = np.random.default_rng(0)
IMAGES = torch.tensor(RNG.normal(size=(4, 3, 10, 14)), dtype=torch.float32)
INDICES = RNG.integers(len(NAMES), size=(4, 10, 14))
ONE_HOT = INDICES[..., None] == np.arange(len(NAMES))


def shares(indices, count, grid):
    """Stretch the masks until the cells hold whole pixels, and count those."""
    (height, width), (items, rows, columns) = grid, indices.shape
    cells = indices.repeat(height, 1).repeat(width, 2).reshape(items, height, rows, width, columns)
    counts = (cells[..., None] == np.arange(count)).sum((2, 4)).reshape(-1, count)
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(1, keepdims=True)


def recorded(masks, names=NAMES, layers="1", **options):
    model = nn.Sequential(nn.Conv2d(3, 6, 3, 3, 1), nn.ReLU(), nn.Flatten())
    batches = [(IMAGES[part], {"masks": masks[part]}) for part in (slice(3), slice(3, 4))]
    return ncd.record(model, batches, layers, annotations={"masks": names}, **options)


def values(acts):
    return acts.annotations.values.toarray()


@given(st.tuples(*[st.integers(1, 9)] * 4), st.integers(1, 70), st.floats(0, 1))
def test_shares_are_exact_areas(sizes, count, unknown):
    rng, grid = np.random.default_rng(0), sizes[2:]
    indices = rng.integers(count, size=(2, sizes[0] + 9, sizes[1]))
    indices[rng.random(indices.shape) < unknown] = -100
    channels = np.where(indices[..., None] < 0, -1, indices[..., None] == np.arange(count))
    for mask in (Mask(indices, count, True), Mask(channels, count, False)):
        found = mask.on(grid).toarray()
        found[found[:, -1] == 1] = np.nan
        np.testing.assert_array_equal(found[:, :-1], shares(indices, count, grid))


@pytest.mark.parametrize(
    "masks",
    [
        INDICES,
        torch.tensor(INDICES, dtype=torch.uint8)[:, None],
        list(torch.tensor(INDICES)),
        INDICES[..., None],
        ONE_HOT,
        ONE_HOT.astype(int),
        torch.tensor(ONE_HOT).half().movedim(-1, 1),
    ],
)
def test_every_form_gives_the_same_shares(masks):
    acts = recorded(masks)
    assert acts.annotations.names == tuple(NAMES)
    assert acts.groups == ()
    assert acts.provenance.grid == (4, 5)
    assert acts.provenance.annotations == {"masks": (*NAMES,)}
    np.testing.assert_array_equal(values(acts), shares(INDICES, 5, (4, 5)))
    np.testing.assert_allclose(values(acts).sum(0) * 140 / 20, ONE_HOT.sum((0, 1, 2)))


def test_several_keys_beside_a_class_mask_that_drops_cells():
    model, labels = nn.Sequential(nn.Conv2d(3, 4, 2, 2)), RNG.integers(-1, 2, (4, 10, 14))
    holes, score = np.where(INDICES > 0, -1, 0), np.array([0.5, np.nan, -2, 0])
    batch = {"input": IMAGES, "labels": labels, "a": holes, "b": score, "c": INDICES}
    acts = ncd.record(model, [batch], "0", annotations={"a": ["x"], "b": ["y"], "c": NAMES})
    parts = [shares(holes, 1, (5, 7)), score.repeat(35)[:, None], shares(INDICES, 5, (5, 7))]
    np.testing.assert_array_equal(
        values(acts), np.hstack(parts)[labels[:, 1::2, 1::2].ravel() >= 0]
    )


def test_annotations_per_item_are_pooled_and_per_token_lose_their_padding():
    acts = recorded(INDICES[:, 0, 0])
    np.testing.assert_array_equal(values(acts), ONE_HOT[:, 0, 0])
    np.testing.assert_array_equal(values(recorded(ONE_HOT[:, 0, 0])), values(acts))
    ids = torch.tensor([[1, 2, 3], [4, 0, 0]])
    model = nn.Sequential(nn.Embedding(5, 4, padding_idx=0))
    acts = ncd.record(model, [(ids, {"tags": ids})], "0", annotations={"tags": NAMES})
    np.testing.assert_array_equal(values(acts), np.eye(5)[1:])


@pytest.mark.parametrize(
    ("masks", "options", "message"),
    [
        (INDICES | 255, {}, "hold 255.*ignore"),
        (INDICES, {"view": "mean"}, "one row per item.*view='pixels'"),
        (INDICES, {"view": "positions"}, r"positions \(4, 5\).*view='pixels'"),
        (INDICES, {"layers": "2"}, "one row per item"),
        (INDICES, {"layers": ["0:input", "1"], "view": "pixels:channels_first"}, "record_by_grid"),
        (INDICES / 255, {}, "integers that index"),
        (INDICES.transpose(0, 2, 1), {}, "transposed"),
        (INDICES % 2, {"names": range(14)}, "may index the names or"),
        (ONE_HOT[:, :5], {}, "second axis or on their last"),
        (np.where(ONE_HOT, np.inf, 0), {}, "infinity"),
        ([*INDICES[:2], INDICES[2, :5], INDICES[3]], {}, "differ in size"),
        ([*ONE_HOT[:3], INDICES[3]], {}, "form that they had"),
        (INDICES[:2], {}, "for 2 items"),
        (NAMES[:4], {}, "text as a group"),
        (INDICES, {"names": [*NAMES, "sky"]}, "'sky' twice"),
        (INDICES, {"names": "sky"}, "a name for each"),
        (INDICES, {"groups": "masks"}, "cannot take the key"),
    ],
)
def test_doubtful_annotations_are_refused(masks, options, message):
    with pytest.raises(ncd.NcdError, match=message):
        recorded(masks, **options)


class Vit(nn.Module):
    def __init__(self, turn=lambda x: x):
        super().__init__()
        self.patches, self.turn = nn.Conv2d(3, 8, 4, 4), turn
        self.others = nn.Parameter(torch.randn(1, 3, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 9, batch_first=True, norm_first=True)

    def forward(self, x):
        tokens = self.turn(self.patches(x).flatten(2).mT)
        return self.block(torch.cat([self.others.expand(len(x), -1, -1), tokens], 1))


@pytest.mark.parametrize("layers", [["block.linear1"], ["patches", "block.linear1"]])
def test_patches_get_their_own_pixels_and_not_the_rest_of_the_image(layers):
    model, seen = Vit().eval(), []
    batch = (IMAGES, INDICES, {"masks": INDICES})
    acts = ncd.record(model, [batch], layers, annotations={"masks": NAMES}, classes=NAMES)
    model.block.linear1.register_forward_hook(lambda *passed: seen.append(passed[2].detach()))
    model(IMAGES)
    np.testing.assert_allclose(acts["block.linear1"], seen[0][:, 3:].flatten(0, 1), atol=1e-5)
    np.testing.assert_array_equal(values(acts), shares(INDICES[:, :8, :12], 5, (2, 3)))
    assert acts.codes.tolist() == INDICES[:, 2:8:4, 2:12:4].ravel().tolist()
    assert acts.provenance.grid == (2, 3)
    assert acts.column("position").tolist() == [*range(6)] * 4


@pytest.mark.parametrize(
    "turn", [lambda x: x.flip(1), lambda x: torch.from_numpy(x.numpy()), lambda x: x[:, :5]]
)
def test_patches_whose_places_are_not_known_are_refused(turn):
    with pytest.raises(ncd.NcdError, match=r"another order|not known where"):
        ncd.record(Vit(turn), [(IMAGES, {"m": INDICES})], "block", annotations={"m": NAMES})


def test_two_axes_that_are_not_those_of_the_image_are_refused():
    conv = nn.Conv3d(3, 4, 1)
    model = nn.Sequential(conv, nn.Flatten(3), nn.ReLU())  # frames × pixels
    batch = (IMAGES[:, :, None].repeat(1, 1, 2, 1, 1), {"m": INDICES})
    with pytest.raises(ncd.NcdError, match="not known where"):
        ncd.record(model, [batch], "2", annotations={"m": NAMES})
