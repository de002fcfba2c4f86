"""What is removed, and on which side the damage counts."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ncd
from tests.capture.nets import Net
from tests.store.autoencoders import KINDS, features_of, made

pytestmark = pytest.mark.filterwarnings("ignore:There are too few draws", "ignore:The whole model")
ONCE = {"draws": 1, "modes": "zero"}


def losses(logits, labels):
    return nn.functional.cross_entropy(logits, labels, reduction="none").detach()


@pytest.fixture
def sentences():
    """Token 0 of a sentence gives its sentiment. Token 3 negates it, and token 4 is idle."""
    torch.manual_seed(0)
    ids = torch.full((120, 6), 5)
    ids[:, 0] = torch.randint(1, 3, (120,))
    ids[torch.rand(120) < 0.4, 2], ids[torch.rand(120) < 0.4, 4] = 3, 4
    table = torch.rand(6, 40) * 0.01
    table[1, 0] = table[2, 1] = table[3, 2:4] = table[4, 4:6] = 1

    def run(net, ids):
        total = net.words(ids).sum(1)
        score = (total[:, 0] - total[:, 1]) * (1 - total[:, 2:4].sum(1))
        return torch.stack([-score, score], 1)

    labels = ((ids[:, 0] == 1) ^ (ids == 3).any(1)).long()
    return Net(run, words=nn.Embedding.from_pretrained(table)), ids, labels


@pytest.mark.parametrize("form", ["groups", "masks", "unlabelled"])
def test_concepts_per_token_change_the_label_of_the_sentence(sentences, form):
    model, ids, labels = sentences
    marks, options = {"negation": ids == 3, "idle": ids == 4}, {}
    if form == "masks":
        options = {"annotations": {"marks": list(marks)}}
        marks = {"marks": torch.stack(list(marks.values()), -1)}
    batches = [(ids, None if form == "unlabelled" else labels, marks)]
    acts = ncd.record(model, batches, "words", **options)
    found = ncd.dissect(acts, ["negation", "idle"], threshold=0.9, exempt="copies")
    target = "prediction" if form == "unlabelled" else None
    table = ncd.ablate(model, batches, found, modes="zero", draws=19, target=target)
    table = table.set_index("concept")
    columns = ["detectors", "accuracy", "damage_on", "damage_off", "p_value", "draws"]
    assert table.loc["negation", columns].tolist() == [2, 1, 1, 0, 0.05, 19]
    assert table.loc["idle", columns].tolist() == [2, 1, 0, 0, 1, 19]


def test_a_table_is_joined_by_number_only_to_the_dissected_items(sentences):
    model, ids, labels = sentences
    table = ncd.Annotations(pd.DataFrame({"negation": (ids == 3).any(1)}).rename_axis("item"))
    loader = DataLoader(TensorDataset(ids, labels), 50, shuffle=True)
    found = ncd.dissect(ncd.record(model, loader, "words"), table, threshold=0.9, exempt="copies")
    row = ncd.ablate(model, loader, found, **ONCE).iloc[0]
    assert [row["damage_on"], row["damage_off"]] == [1, 0]
    others = [(ids.flip(0), labels.flip(0))]
    with pytest.raises(ncd.NcdError, match="another recording"):
        ncd.ablate(model, others, found, **ONCE)
    own = ncd.Annotations({"negation": (ids.flip(0) == 3).any(1)})
    assert ncd.ablate(model, others, found, annotations=own, **ONCE)["damage_on"].item() == 1

    class Shuffling:
        def __iter__(self):
            yield from loader

    with pytest.raises(ncd.NcdError, match=r"list\(batches\)"):
        ncd.ablate(model, Shuffling(), found, annotations=own, **ONCE)


def test_a_list_of_units_has_random_concepts_only_if_its_concept_is_known(sentences):
    model, ids, labels = sentences
    batches = [(ids, labels, {"negation": ids == 3})]
    bare = ncd.ablate(model, batches, {"words": [2, 3]}, modes="zero", draws=19)
    assert bare["damage_on"].item() == pytest.approx((ids == 3).any(1).numpy().mean())
    assert np.isnan(bare["p_value"].item())
    assert "no random concepts" in bare.attrs["notes"][0]
    listed = pd.DataFrame({"layer": "words", "unit": [2, 3], "concept": "negation"})
    direction = pd.DataFrame({"negation": np.isin(range(40), [2, 3]) * 3.0})
    probes = ncd.probe(ncd.record(model, batches, "words"), ["negation"], exempt="copies")
    probed = ncd.ablate(model, batches, probes, **ONCE)
    assert probed.equals(ncd.ablate(model, batches, probes.directions, **ONCE))
    for units in (listed, {"words": direction}):
        row = ncd.ablate(model, batches, units, modes="zero", draws=19).iloc[0]
        assert [row["damage_on"], row["damage_off"], row["p_value"]] == [1, 0, 0.05]


@pytest.mark.parametrize(
    ("units", "message"),
    [
        ({"words": [40]}, "no unit 40"),
        ({"words": [-1]}, "whole numbers"),
        ({"words": [0.5]}, "whole numbers"),
        ({"words": np.eye(40)}, "DataFrame"),
        ({"words": []}, "no detectors"),
        ({"word*": [1]}, "exact name"),
        ([1, 2], "Expected a Dissection"),
    ],
)
def test_bad_lists_are_refused(sentences, units, message):
    with pytest.raises(ncd.NcdError, match=message):
        ncd.ablate(sentences[0], [sentences[1:]], units)


def test_meaningless_splits_do_not_beat_random_splits_as_they_beat_random_neurons():
    """Each of 12 classes has a neuron of its own, so every split is used as much as any other."""
    model, labels = nn.Sequential(nn.ReLU(), nn.Linear(60, 12)), torch.arange(120) % 12
    model[1].weight.data, model[1].bias.data = torch.eye(12, 60), torch.zeros(12)
    batches = [(torch.eye(12, 60)[labels] + torch.rand(120, 60) / 9, labels, {"low": labels < 3})]
    acts = ncd.record(model, batches, "0")
    for concepts in (ncd.Concepts.from_sets({"low": [0, 1, 2]}, range(12)), ["low"]):
        found = ncd.dissect(acts, concepts, by="item")
        table = ncd.ablate(model, batches, found, modes="zero", draws=19)
        row = table.iloc[-1]
        assert row["p_neurons"] == 0.05 < row["p_value"] <= row["p_adjusted"]
        assert row["null"] == "classes"


def test_too_few_splits_are_said_to_be_too_few():
    model, labels = nn.Sequential(nn.ReLU()), torch.arange(40) % 4
    batches, low = [(torch.eye(4)[labels], labels)], {"low": [0, 1]}
    acts = ncd.record(model, batches, "0")
    found = ncd.dissect(acts, ncd.Concepts.from_sets(low, range(4)), null="classes")
    with pytest.warns(ncd.NcdWarning, match="too few draws to tell for 'low'"):
        assert ncd.ablate(model, batches, found)["draws"].tolist() == [5] * 4


@pytest.fixture
def pooling():
    torch.manual_seed(0)
    parts = {"same": nn.Linear(6, 6, bias=False), "act": nn.Tanh(), "out": nn.Linear(6, 3)}
    model = Net(lambda net, x: net.out(net.act(net.same(x)).square().mean(1)), **parts)
    model.same.weight.data = torch.eye(6)
    return model, torch.randn(30, 4, 6), torch.arange(30) % 3


@pytest.mark.parametrize("mode", ["zero", "mean"])
@pytest.mark.parametrize(
    ("kind", "view"),
    [(kind, "positions") for kind in KINDS] + [("scaled", "mean"), ("top", "last")],
)
def test_features_are_taken_out_and_the_reconstruction_error_stays(pooling, kind, view, mode):
    (model, x, labels), coder = pooling, made(kind, 6, 20)
    hidden = x.tanh()
    rows = {"positions": hidden.flatten(0, 1), "mean": hidden.mean(1), "last": hidden[:, -1]}[view]
    features = features_of(coder, rows, 20)
    chosen = features.sum(0).topk(3).indices
    edited = features.clone()
    edited[:, chosen] = features[:, chosen].mean(0) * (mode == "mean")

    @torch.no_grad()
    def decoded(values):
        is_top = isinstance(coder.encode(rows), tuple)
        return coder.decode(values, *[torch.arange(20).repeat(len(rows), 1)] * is_top)

    change = (decoded(edited) - decoded(features)).reshape(30, -1, 6)
    hidden = hidden + change * (torch.arange(4)[:, None] == 3 if view == "last" else 1)
    expected = losses(model.out(hidden.square().mean(1)), labels) - losses(model(x), labels)
    options = {"bases": {"act": coder.train()}, "view": view, "modes": mode, "draws": 1}
    table = ncd.ablate(model, [(x, labels)], {"act": chosen}, metric="loss", **options)
    assert table["damage_on"].item() == pytest.approx(expected.mean().item(), abs=1e-5)
    assert abs(expected.mean()) > 1e-4
    assert coder.training


@pytest.mark.parametrize("kind", ["matrix", "whitened"])
def test_directions_are_projected_out_of_every_position(pooling, kind, tmp_path):
    model, x, labels = pooling
    batches = [(x, labels, {"high": x[..., 0].mean(1) > 0})]
    acts = ncd.record(model, batches, "act")
    basis = torch.randn(6, 9).numpy() if kind == "matrix" else PCA(4, whiten=True).fit(acts["act"])
    found = ncd.dissect(acts.project({"act": basis}), ["high"], permutations=0, threshold=0.3)
    table = ncd.ablate(model, batches, found, **ONCE)
    assert len(table)
    for row in table.itertuples():
        units = found.detectors.query("sign == @row.sign")["unit"].to_numpy()
        columns, centre = (basis, 0) if kind == "matrix" else (basis.components_.T, basis.mean_)
        span, hidden = np.linalg.qr(columns[:, units])[0], x.tanh().numpy()
        hidden = torch.tensor(hidden - (hidden - centre) @ span @ span.T)
        logits = (model.out(hidden.square().mean(1)), model(x))
        after, before = (losses(z, labels)[batches[0][2]["high"] == (row.sign > 0)] for z in logits)
        expected = [
            before.mean(),
            (after - before).mean(),
            ((-after).exp() - (-before).exp()).mean(),
        ]
        own = [row.loss, row.loss_change, row.probability_change]
        assert own == pytest.approx(np.array(expected), abs=1e-5)

    found.save(tmp_path / "found.ncd")
    loaded = ncd.load(tmp_path / "found.ncd")
    assert ncd.ablate(model, batches, loaded, bases={"act": basis}, **ONCE).equals(table)
    for bases, message in ((None, "Pass bases="), ({"act": np.eye(6)}, "not as it was")):
        with pytest.raises(ncd.NcdError, match=message):
            ncd.ablate(model, batches, loaded, bases=bases)


def test_views_that_cannot_be_inverted_are_refused(pooling):
    model, x, labels = pooling
    acts = ncd.record(model, [(x, labels)], "act", view=lambda values, _: values.mean(1).flip(1))
    found = ncd.dissect(acts, ["label"], permutations=0, threshold=0)
    with pytest.raises(ncd.NcdError, match="cannot be inverted"):
        ncd.ablate(model, [(x, labels)], found)
    assert (
        ncd.ablate(model, [(x, labels)], found, allow="views", **ONCE).attrs["allowed"] == "views"
    )
    with pytest.raises(ncd.NcdError, match="cannot be inverted"):
        ncd.ablate(model, [(x, labels)], {"act": [0]}, bases={"act": np.eye(6)}, view="max")


def test_metrics_and_targets_of_your_own(pooling):
    model, x, labels = pooling
    before, after = model(x), model.out(x.tanh().index_fill(2, torch.tensor(1), 0).square().mean(1))
    batches = [(x, labels, {"other": labels.flip(0)})]

    def damage(**options):
        return ncd.ablate(model, batches, {"act": [1]}, **ONCE, **options)["damage_on"].item()

    for target, truth in (("other", labels.flip(0)), ("prediction", before.argmax(1))):
        expected = (losses(after, truth) - losses(before, truth)).mean().item()
        assert damage(metric="loss", target=target) == pytest.approx(expected, abs=1e-6)
    distance = damage(metric=lambda now, intact: -(now - intact).norm(dim=1), target="prediction")
    assert distance == pytest.approx((after - before).norm(dim=1).mean().item())
    shares = damage(metric="loss", forward=lambda m, x: m(x).softmax(1))
    assert shares == pytest.approx(damage(metric="loss"), abs=1e-6)
    with pytest.raises(ncd.NcdError, match="without averaging"):
        damage(metric=lambda output, _: output.mean())


def test_masks_count_for_the_pixels_of_a_finer_output():
    def run(net, x):
        return nn.functional.interpolate(net.pool(x), scale_factor=2)

    model = Net(run, pool=nn.AvgPool2d(2))
    labels = torch.randint(3, (9, 4, 4)).repeat_interleave(2, 1).repeat_interleave(2, 2)
    x = nn.functional.one_hot(labels).movedim(-1, 1) + torch.tensor([0.1, 0, 0])[:, None, None]
    batches = [(x, labels, {"masks": labels})]
    acts = ncd.record(model, batches, "pool", annotations={"masks": list("abc")})
    for concepts in (["b"], ncd.Concepts.from_sets({"b": [1]}, range(3))):
        row = ncd.ablate(model, batches, ncd.dissect(acts, concepts), **ONCE).iloc[-1]
        assert [row["damage_on"], row["damage_off"]] == pytest.approx([1, 0])


def test_a_causal_language_model_is_scored_as_its_own_loss_scores_it():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=11, n_embd=16, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, layer = transformers.GPT2LMHeadModel(config).eval(), "transformer.h.1.mlp.act"
    ids, real = torch.randint(1, 11, (6, 8)), torch.arange(8) < torch.arange(3, 9)[:, None]
    batch = {"input_ids": ids * real, "attention_mask": real, "labels": ids.where(real, -100)}
    acts = ncd.record(model, [batch], layer)
    found = ncd.dissect(
        acts, ncd.Concepts.from_sets({"low": range(1, 6)}, range(1, 11)), min_count=1
    )
    table, before = ncd.ablate(model, [batch], found, **ONCE), model(**batch)
    right = (before.logits.argmax(-1)[:, :-1] == batch["labels"][:, 1:])[real[:, 1:]]
    assert table.attrs["loss"] == pytest.approx(before.loss.item())
    assert table.attrs["accuracy"] == pytest.approx(right.numpy().mean())
    listed = ncd.ablate(model, [batch], {layer: range(40)}, **ONCE)
    assert listed.attrs["replayed"]
    assert listed.attrs["shift"]

    def fit(output, labels):
        return -losses(output.logits[:, :-1].transpose(1, 2), labels[:, 1:])

    own = ncd.ablate(model, [batch], {layer: range(40)}, metric=fit, **ONCE)
    assert own["damage_on"].item() == pytest.approx(listed["loss_change"].item(), abs=1e-6)
    model.get_submodule(layer).register_forward_hook(lambda *a: a[2] * (torch.arange(64) >= 40))
    expected = (model(**batch).loss - before.loss).item()
    assert listed["loss_change"].item() == pytest.approx(expected, abs=1e-6)
    shifted = batch | {"labels": batch["labels"].roll(-1, 1)}
    assert not ncd.ablate(model, [shifted], {layer: [0]}, **ONCE).attrs["shift"]


def test_the_printed_table_has_the_answer_and_the_notes():
    model, loud = nn.Sequential(nn.ReLU()), torch.arange(60) % 2
    batches = [(torch.eye(2)[loud], loud, {"<loud>": loud.bool()})]
    found = ncd.dissect(ncd.record(model, batches, "0"), ["<loud>"])
    table = ncd.ablate(model, batches, found, modes="zero")
    (row,) = (line.split() for line in repr(table).splitlines() if line.startswith("+ <loud>"))
    assert [*row[2:6], *row[-2:]] == ["zero", "1", "100.0", "0.0", "0.025", "0.025*"]
    assert "accuracy lost (percentage points)" in repr(table)
    assert "+ &lt;loud&gt;" in table._repr_html_()
    listed = ncd.ablate(model, batches, {"0": [1]}, **ONCE)
    assert listed.attrs["notes"][0] in " ".join(repr(listed).split())


def test_a_model_without_a_classifier_needs_a_metric():
    model = Net(lambda net, x: {"last_hidden_state": net.act(x)}, act=nn.ReLU())
    batches = [(torch.ones(6, 4), {"y": torch.full((6,), 0.5)})]
    with pytest.raises(ncd.NcdError, match="only hidden states"):
        ncd.ablate(model, batches, {"act": [0]})

    def error(output, y):
        return -(output["last_hidden_state"].sum(1) - y).abs()

    table = ncd.ablate(model, batches, {"act": [0]}, modes="zero", metric=error, target="y")
    assert table["damage_on"].tolist() == [-1]


def test_without_labels_only_what_is_known_to_score_classes_is_read_so():
    model, x = nn.Sequential(nn.ReLU()), torch.eye(2)[torch.arange(6) % 2] + 1

    def ablated(**options):
        return ncd.ablate(model, [(x,)], {"0": [1]}, **ONCE, **options)

    for options in ({}, {"metric": "loss"}, {"classes": ["a", "b", "c"]}):
        with pytest.raises(ncd.NcdError, match="nothing says what the model's 2 outputs are"):
            ablated(**options)
    for options in (
        {"target": "prediction"},
        {"classes": ["a", "b"]},
        {"predict": lambda output: output.argmax(1)},
        {"forward": lambda m, x: {"logits": m(x)}},
        {"forward": lambda m, x: m(x).softmax(1)},
        {"forward": lambda m, x: m(x).log_softmax(1)},
    ):
        assert ablated(**options)["damage_on"].item() == 0.5
    own = ablated(metric=lambda output, intact: -(output - intact).flatten(1).norm(dim=1))
    assert own["damage_on"].item() == 1.5
    assert own["accuracy"].isna().all()


def test_a_model_that_fails_after_the_layers_cannot_be_ablated():
    model = Net(lambda net, x: net.act(x).view(7, -1), act=nn.ReLU())
    with pytest.raises(ncd.NcdError, match="needs its output"):
        ncd.ablate(model, [(torch.ones(6, 4), [0, 1] * 3)], {"act": [0]})
