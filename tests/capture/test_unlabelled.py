"""Recording without labels, and with groups per position."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ncd
from ncd.capture.batches import read_batch

X = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
SITES = ["a", "", "b", "a"]
IDS = torch.tensor([[1, 2, 3, 4, 5], [6, 7, 8, 0, 0], [9, 1, 0, 0, 0]])
TENSES = [["past" if token % 2 else "" for token in row] for row in IDS.tolist()]


class Text(nn.Module):
    def __init__(self, turn=lambda x: x):
        super().__init__()
        self.embed, self.fc, self.turn = nn.Embedding(10, 6), nn.Linear(6, 7), turn

    def forward(self, input_ids, attention_mask=None, **others):
        assert not others
        return self.fc(self.turn(self.embed(input_ids)))


def relu(batches, **options):
    return ncd.record(nn.Sequential(nn.ReLU()), batches, "0", **options)


@pytest.mark.parametrize(
    "batches",
    [
        [X[:3], X[3:]],
        [X.numpy()],
        [(X, None)],
        [{"input": X}],
        [{"input": X, "labels": None, "target": X}],
        DataLoader(TensorDataset(X), 2),
    ],
)
def test_batches_without_labels_have_one_class(batches):
    acts = relu(batches)
    np.testing.assert_array_equal(acts["0"], X.relu())
    assert acts.classes == ("all",)
    assert acts.column("item").tolist() == [0, 1, 2, 3]
    assert not acts.provenance.labelled
    assert acts.provenance.classes is None
    assert "all" not in repr(acts)
    assert acts.provenance.grid == ()


def test_groups_may_be_unknown(tmp_path):
    groups = {"site": SITES, "age": [1.5, np.nan, 3, 4]}
    for acts in (
        relu([(X, groups)]),
        relu([(X, None, groups)], store=tmp_path / "a"),
        ncd.from_arrays({"0": X}, groups=groups),
        ncd.write_arrays([({"0": X}, groups)], tmp_path / "b"),
    ):
        assert acts.classes == ("all",)
        assert not acts.provenance.labelled
        assert acts.column("site").tolist() == SITES
        np.testing.assert_array_equal(acts.column("age"), groups["age"])


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([{"input": X, "tags": [0] * 4}], {"classes": ["a"]}, "needs the key 'labels'.*tags"),
        ([{"input": X, "lables": [0] * 4}], {}, "'lables'.*Rename"),
        ([(X,)], {"classes": ["a"]}, "without labels"),
        ([X, (X, [0] * 4)], {}, "no labels, and a later one has some"),
        ([(X, [0] * 4), X], {}, "a later one has none"),
        ((X, torch.arange(4)), {}, r"\[\(inputs, labels\)\]"),
        (X, {}, "in a list"),
        ([(X, {"site": SITES}), (X, {"site": [np.nan] * 4})], {}, "text and NaN"),
        ([((X, X[:2]),)], {}, "how many items"),
    ],
)
def test_doubtful_batches_are_refused(batches, options, message):
    with pytest.raises(ncd.NcdError, match=message):
        relu(batches, **options)


def test_ablation_reads_no_batch_without_labels():
    with pytest.raises(ncd.NcdError, match="without labels"):
        read_batch((X,), [], [])


@pytest.mark.parametrize("labels", [{}, {"labels": [0, 1, 0]}])
def test_a_group_per_token(labels):
    model, real = Text(), IDS > 0
    batch = {"input_ids": IDS, "attention_mask": real, "tense": TENSES, "text": [7, 8, 9], **labels}
    acts = ncd.record(model, [batch], "fc", groups=["tense", "text"])
    np.testing.assert_allclose(acts["fc"], model(IDS)[real].detach(), atol=1e-6)
    assert acts.column("tense").tolist() == np.array(TENSES)[real].tolist()
    assert acts.column("text").tolist() == [7] * 5 + [8] * 3 + [9] * 2
    assert acts.column("position").tolist() == real.nonzero()[:, 1].tolist()
    with pytest.raises(ncd.NcdError, match=r"Group 'tense'.*view='positions'"):
        ncd.record(model, [batch], "fc", groups="tense", view="mean")


@pytest.mark.parametrize(
    "turn", [lambda x: x.flip(1), lambda x: torch.from_numpy(x.numpy()[:, ::-1].copy())]
)
@pytest.mark.parametrize("annotations", [None, {"odd": ["no", "yes"]}])
def test_groups_and_annotations_per_position_need_the_inputs_order(turn, annotations):
    ids = torch.randint(10, (3, 9))
    with pytest.raises(ncd.NcdError, match="another order"):
        ncd.record(Text(turn), [(ids, {"odd": ids % 2})], "fc", annotations=annotations)


def test_arrays_without_labels_may_have_positions(tmp_path):
    values = np.arange(24.0).reshape(2, 3, 4)
    acts = ncd.write_arrays([values, values], tmp_path / "a", compute=lambda x: {"l": x})
    np.testing.assert_array_equal(acts["l"], np.tile(values.reshape(6, 4), (2, 1)))
    assert acts.column("item").tolist() == np.arange(4).repeat(3).tolist()
    assert acts.provenance.grid == (3,)
    acts = ncd.write_arrays([({"l": values}, [0, 1], {"t": values[..., 0]})], tmp_path / "b")
    assert acts.codes.tolist() == [0, 0, 0, 1, 1, 1]
    np.testing.assert_array_equal(acts.column("t"), acts["l"][:, 0])
    with pytest.raises(ncd.NcdError, match="no labels"):
        ncd.from_arrays({"l": values[0]}, classes=["a"])
    with pytest.raises(ncd.NcdError, match="2 rows, but there are 3"):
        ncd.from_arrays({"l": values[0], "m": values[0, :2]})
