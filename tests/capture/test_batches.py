"""Batches as labs have them."""

import copy

import pytest
import torch
from torch import nn

import ncd
from ncd.capture.dry_run import dry_run
from ncd.capture.model import Runner
from tests.capture.nets import LABELS, Net, assert_rows

pytestmark = pytest.mark.filterwarnings("error::ncd.NcdWarning")


class Taking(nn.Module):
    """Takes one argument, and picks its input out of that."""

    def __init__(self, pick):
        super().__init__()
        self.pick, self.fc = pick, nn.Linear(3, 5)

    def forward(self, given):
        return self.fc(self.pick(given))


class Holder:
    def __init__(self, **held):
        vars(self).update(held)

    def to(self, device):
        moved = copy.copy(self)
        moved.device = device
        return moved


@pytest.mark.parametrize(
    ("batch", "pick"),
    [
        (lambda x: ([x, x[:, :1]], LABELS), lambda given: given[0]),
        (lambda x: ([x, x, x, x], LABELS), lambda given: sum(given) / 4),
        (lambda x: ({"a": x, "b": -x}, LABELS), lambda given: given["a"]),
        (lambda x: {"a": x, "label": LABELS}, lambda given: given["a"]),
        (lambda x: {"image": x, "idx": torch.arange(4), "label": LABELS}, lambda given: given),
        (lambda x: {"given": x, "text": list("abcd"), "more": x, "label": LABELS}, lambda x: x),
        (lambda x: (x, LABELS, ("a.png", "b.png", "c.png", "d.png")), lambda given: given),
        (lambda x: (Holder(x=x), LABELS), lambda given: given.x.to(given.device)),
    ],
)
def test_the_inputs_reach_the_model_in_the_form_that_it_takes(batch, pick):
    model, x = Taking(pick), torch.randn(4, 3)
    assert_rows(ncd.record(model, [batch(x)], "fc"), model.fc(x))


def test_extra_columns_do_not_reach_a_model_behind_a_wrapper():
    model, x = Net(lambda net, **given: net.inner(**given), inner=Taking(abs)), torch.randn(4, 3)
    batch = {"given": x, "idx": torch.arange(4), "text": list("abcd"), "label": LABELS}
    assert_rows(ncd.record(model, [batch], "inner.fc"), model(given=x))


def test_a_misspelt_input_is_not_taken_for_an_extra_column():
    model = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    batch = {"src": torch.randn(4, 3, 4), "src_key_pading_mask": torch.zeros(4, 3), "label": LABELS}
    with pytest.raises(ncd.NcdError, match="Did you mean 'src_key_padding_mask'"):
        ncd.record(model, [batch], "norm1")


def test_elements_after_the_labels_are_the_named_groups():
    model, x, index = Taking(abs), torch.randn(4, 3), torch.tensor([7, 5, 3, 1])
    acts = ncd.record(model, [(x, LABELS, list("abcd"), index)], "fc", groups=["path", "index"])
    assert acts.samples[["path", "index"]].to_dict("list") == {
        "path": [*"abcd"],
        "index": [7, 5, 3, 1],
    }
    with pytest.raises(ncd.NcdError, match=r"name each in `groups`.*\(\(ids, mask\), labels\)"):
        ncd.record(model, [(x, torch.ones(4, 3), LABELS)], "fc")


def test_classes_as_a_mapping_from_numbers():
    batches = [(torch.randn(4, 3), LABELS)]
    for classes in ({1: "owl", 0: "hen"}, {"1": "owl", "0": "hen"}):
        acts = ncd.record(Taking(abs), batches, "fc", classes=classes)
        assert acts.samples["label"].tolist() == ["hen", "owl"] * 2
    for classes in ({1: "owl", 2: "hen"}, {"owl": 1, "hen": 0}):
        with pytest.raises(ncd.NcdError, match="mapping from 0, 1, 2"):
            ncd.record(Taking(abs), batches, "fc", classes=classes)


def test_a_negative_label_that_is_a_named_class_is_not_dropped():
    x, signs = torch.randn(4, 3), 2 * LABELS - 1
    with pytest.raises(ncd.NcdError, match="`classes` names -1"):
        ncd.record(Taking(abs), [(x, signs)], "fc", classes=[-1, 1])
    with pytest.raises(ncd.NcdError, match="`classes` names -1"):
        ncd.from_arrays({"x": x}, signs, classes=[-1, 1])
    acts = ncd.record(Taking(abs), [(x, signs.numpy().astype(str))], "fc", classes=[-1, 1])
    assert acts.samples["label"].tolist() == ["-1", "1"] * 2


@pytest.mark.parametrize("classes", [None, list("abc")])
def test_one_hot_labels_are_not_read_as_positions(classes):
    batches = [(torch.randn(4, 3, 3), torch.eye(3)[[0, 1, 2, 0]])]
    with pytest.raises(ncd.NcdError, match=r"one-hot.*argmax"):
        ncd.record(Taking(abs), batches, "fc", classes=classes)
    assert len(ncd.record(Taking(abs), batches, "fc", view="positions")) == 12


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.nodes, self.graphs = nn.Linear(3, 5), nn.ReLU(), nn.Tanh()

    def forward(self, x, edge_index, weight=None, batch=None):
        own = self.fc(x)
        if edge_index.is_floating_point():
            return self.nodes(edge_index @ own)
        sent = own[edge_index[0]] * (1 if weight is None else weight[:, None])
        own = self.nodes(own.index_add(0, edge_index[1], sent))
        if batch is None:
            return own
        return self.graphs(own.new_zeros(int(batch.max()) + 1, 5).index_add(0, batch, own))


@pytest.mark.parametrize("form", ["edges", "dense", "sparse", "object"])
def test_the_nodes_of_a_graph(form):
    model, x, labels = Convolving(), torch.randn(12, 3), torch.arange(12) % 2
    edges, weights, matrix = torch.randint(12, (2, 30)), torch.rand(30), torch.rand(12, 12)
    inputs = {"dense": (x, matrix), "sparse": (x, matrix.to_sparse())}.get(
        form, (x, edges, weights)
    )
    graph = Holder(x=x, edge_index=edges, weight=weights, y=labels)
    acts = ncd.record(model, [graph if form == "object" else (inputs, labels)], "nodes")
    assert_rows(acts, model(*inputs))


def test_nodes_that_the_model_sorts_are_refused():
    def run(net, x, edge_index):
        return net.fc(x[edge_index[0].bincount(minlength=len(x)).argsort()])

    inputs = (torch.randn(12, 3), torch.randint(12, (2, 30)))
    with pytest.raises(ncd.NcdError, match="do not follow"):
        ncd.record(Net(run, fc=nn.Linear(3, 5)), [(inputs, torch.arange(12) % 2)], "fc")


@pytest.mark.parametrize("sizes", [[3, 5, 2, 6], [4, 4, 4, 4]])
def test_a_batch_of_graphs_with_a_label_each(sizes):
    model, graphs = Convolving(), [(torch.randn(n, 3), torch.randint(n, (2, 7))) for n in sizes]

    def joined(part):
        counts = torch.tensor([0] + [len(x) for x, _ in part])
        edges = [each + start for (_, each), start in zip(part, counts.cumsum(0), strict=False)]
        x, batch = torch.cat([x for x, _ in part]), torch.repeat_interleave(counts[1:])
        return Holder(x=x, edge_index=torch.cat(edges, 1), batch=batch, y=LABELS[: len(part)])

    acts = ncd.record(
        model, [joined(graphs), joined(graphs[1:3]), joined(graphs[:1])], ["nodes", "graphs"]
    )
    nodes = [model(*graph) for graph in (*graphs, *graphs[1:3], graphs[0])]
    assert_rows(acts, torch.stack([each.mean(0) for each in nodes]), "nodes")
    assert_rows(acts, torch.stack([each.sum(0).tanh() for each in nodes]), "graphs")


def test_nodes_that_depend_on_the_other_graphs_of_their_batch_are_refused():
    model = Net(lambda net, x, edge_index, batch: net.fc(x - x.mean(0)), fc=nn.Linear(3, 5))
    edges = torch.tensor([[0, 1, 3, 5], [1, 2, 4, 3]])
    inputs = (torch.randn(6, 3), edges, torch.arange(6) // 3)
    with pytest.raises(ncd.NcdError, match="rest of its batch"):
        ncd.record(model, [(inputs, torch.arange(6) % 2)], "fc")


def test_only_the_vectors_that_the_model_needs_on_the_cpu_stay_there():
    """The meta device stands in for a GPU."""

    def run(net, x, speaker, lengths):
        assert (x.is_meta, speaker.is_meta, lengths.is_meta) == (True, True, False)

    runner = Runner(Net(run), None)
    runner.device = torch.device("meta")
    dry_run(
        runner, {"x": torch.ones(4, 3), "speaker": LABELS, "lengths": LABELS + 1}, [runner.model]
    )
    assert list(runner.calling.left_on_cpu) == [("lengths",)]


def test_an_input_without_entries():
    model, x = Net(lambda net, x, boxes: net.fc(x), fc=nn.Linear(3, 5)), torch.randn(4, 3)
    batches = [((x, torch.zeros(count, 5)), LABELS) for count in (0, 3)]
    assert_rows(ncd.record(model, batches, "fc"), model.fc(x).repeat(2, 1))


def test_texts_laid_end_to_end_with_offsets():
    model = Net(lambda net, ids, offsets: net.bag(ids, offsets), bag=nn.EmbeddingBag(9, 3))
    inputs = (torch.randint(9, (14,)), torch.tensor([0, 3, 4, 10]))
    assert_rows(ncd.record(model, [(inputs, LABELS)], "bag"), model(*inputs))
