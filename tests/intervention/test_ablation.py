import copy

import numpy as np
import pytest
import torch
from torch import nn

import ncd
from tests.capture.nets import Net

pytestmark = pytest.mark.filterwarnings("ignore:There are too few draws")
CLASSES = list("abcd")
CONCEPTS = ncd.Concepts.from_sets({"causal": ["a", "b"], "bystander": ["a", "c"]}, CLASSES)


@pytest.fixture
def wired():
    """Units 0-3 fire on a and b, and the output needs them. Units 4-7 fire on a and c, unread.

    Unit 8 fires weakly on a and c and is read. Unit 9 is dead; the other 190 are constant.
    """
    hidden, out = nn.Linear(4, 200), nn.Linear(200, 4)
    with torch.no_grad():
        hidden.weight.zero_(), hidden.bias.fill_(1), out.weight.zero_()
        hidden.bias[:10] = 0
        hidden.weight[:4, :2] = hidden.weight[4:8, ::2] = 1
        hidden.weight[8, ::2], hidden.bias[8] = 1, 9
        out.weight[:2, :4], out.weight[::2, 8] = 1, 1
        out.bias[:] = torch.tensor([-9.5, 0, -9.5 + 3, 3])
    model, labels = nn.Sequential(hidden, nn.ReLU(), out), torch.arange(40) % 4
    batches = [(torch.eye(4)[part], part) for part in labels.split(16)]
    return model, batches, ncd.dissect(ncd.record(model, batches, "1", classes=CLASSES), CONCEPTS)


def test_ablation_finds_the_causal_set_and_clears_the_correlated_one(wired):
    model, batches, found = wired
    before = copy.deepcopy(model.state_dict())
    result = ncd.ablate(model, iter(batches), found)
    assert result.attrs["accuracy"] == 1
    table = result.set_index(["concept", "mode"])[
        ["detectors", "damage_on", "damage_off", "p_value"]
    ]
    assert table.loc["causal"].values.tolist() == [[4, 1, 0, 1 / 40]] * 2
    assert table.loc["bystander"].values.tolist() == [[4, 0, 0, 1]] * 2
    assert result["random_on"].max() < 0.1
    torch.testing.assert_close(model.state_dict(), before)
    assert not model[1]._forward_hooks


@pytest.mark.parametrize("mode", ["zero", "mean"])
def test_damage_equals_an_ablation_by_hand_with_merged_classes_and_channels(mode):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(5, 12, 1), nn.ReLU(), nn.Flatten(), nn.Linear(36, 5))
    labels = torch.randint(5, (300,))
    x = torch.eye(5)[labels][..., None] * 2 + torch.randn(300, 5, 3)
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(30):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimiser.step()
    batches = [(x[:100], labels[:100]), (x[100:], labels[100:])]
    acts = ncd.record(model, batches, "1", classes=list("abcde")).relabel({"e": "a"})
    found = ncd.dissect(acts, CONCEPTS, threshold=0.05)
    result = ncd.ablate(model, batches, found, modes=mode, draws=3)
    merged = labels % 4
    for row in result.itertuples():
        units = found.detectors.query("concept == @row.concept and sign == @row.sign")[
            "unit"
        ].tolist()
        hidden = model[:2](x).detach()
        hidden[:, units] = hidden.mean((0, 2))[units, None] * (mode == "mean")
        lost = (model(x).argmax(1) == labels).double() - (
            model[2:](hidden).argmax(1) == labels
        ).double()
        side = CONCEPTS.to_frame()[row.concept].to_numpy() == (row.sign > 0)
        per_class = np.array([lost[merged == label].mean() for label in range(4)])
        assert [row.damage_on, row.damage_off] == pytest.approx(
            [per_class[side].mean(), per_class[~side].mean()]
        )
    assert result["damage_on"].max() > 0.05


def test_units_of_heads_that_are_folded_into_the_batch_are_removed_as_by_hand():
    def run(net, x):
        heads = net.act(net.fc(x).unflatten(2, (3, 8)).transpose(1, 2).flatten(0, 1))
        return net.out(heads.unflatten(0, (len(x), 3)).mean(2).flatten(1))

    model = Net(run, fc=nn.Linear(4, 24), act=nn.ReLU(), out=nn.Linear(24, 4))
    labels = torch.arange(200) % 4
    x = 3 * torch.eye(4)[labels, None] + torch.randn(200, 5, 4)
    hidden = model.fc(x).relu().mean(1).detach()
    model.out.weight.data = torch.linalg.lstsq(hidden, torch.eye(4)[labels]).solution.T
    found = ncd.dissect(ncd.record(model, [(x, labels)], "act", classes=CLASSES), CONCEPTS)
    result = ncd.ablate(model, [(x, labels)], found, modes="zero", draws=1)
    for row in result.itertuples():
        chosen = found.detectors.query("concept == @row.concept and sign == @row.sign")
        without = hidden.index_fill(1, torch.tensor(chosen["unit"].tolist()), 0)
        right = [(model.out(each).argmax(1) == labels).double() for each in (hidden, without)]
        side = torch.tensor(CONCEPTS.to_frame()[row.concept].to_numpy() == (row.sign > 0))[labels]
        assert row.damage_on == pytest.approx(float((right[0] - right[1])[side].mean()))
    assert result["damage_on"].max() > 0.05


def test_ablation_refuses_what_it_cannot_judge(wired):
    model, batches, found = wired
    with pytest.raises(ncd.NcdError, match="predict="):
        ncd.ablate(model, batches, found, forward=lambda m, x: m[:2](x))
    with pytest.raises(ncd.NcdError, match="Did you mean 'causal'"):
        ncd.ablate(model, batches, found, concepts=["casual"])


def test_the_untrained_control_equals_dissections_of_fresh_models(wired):
    model, batches, found = wired
    built, state = [], torch.get_rng_state()

    def build():
        built.append(nn.Sequential(nn.Linear(4, 200), nn.ReLU(), nn.Linear(200, 4)))
        return built[-1]

    result = ncd.untrained_control(build, batches, found).iloc[0]
    assert torch.equal(state, torch.get_rng_state())
    counts = [
        len(ncd.dissect(ncd.record(m, batches, "1", classes=CLASSES), CONCEPTS).detectors)
        for m in built
    ]
    assert result.tolist() == ["1", "all", 8, np.mean(counts), min(counts), max(counts)]

    before = copy.deepcopy(model.state_dict())
    assert ncd.untrained_control(model, batches, found)["control"].item() == pytest.approx(
        np.mean(counts), rel=0.2
    )
    torch.testing.assert_close(model.state_dict(), before)
    with pytest.raises(ncd.NcdError, match="other class counts"):
        ncd.untrained_control(model, batches[:2], found)


@pytest.mark.parametrize("method", ["median_contrast", "pearson", "auroc"])
def test_a_neuron_that_is_dead_in_the_trained_model_counts_in_an_untrained_one(method):
    labels = torch.arange(400) % 2
    batches = [(torch.randn(400, 4) + 3 * labels[:, None] - 1.5, labels)]
    trained, fresh = (nn.Sequential(nn.Linear(4, 100), nn.ReLU()) for _ in range(2))
    trained[0].bias.data[:80] = -100
    concepts = ncd.Concepts.from_sets({"t": [0]}, range(2))
    found, expected = (
        ncd.dissect(ncd.record(each, batches, "1"), concepts, method=method, permutations=0)
        for each in (trained, fresh)
    )
    control = ncd.untrained_control(lambda: copy.deepcopy(fresh), batches, found)
    assert control["control"].item() == len(expected.detectors) > 20


def test_ablation_does_not_mistake_features_for_scores_or_an_unread_tensor_for_useless(wired):
    model, batches, found = wired
    unnamed = ncd.dissect(
        ncd.record(model, batches, "1"), ncd.Concepts.from_sets({"t": [0, 1]}, range(4))
    )
    with pytest.raises(ncd.NcdError, match="predict="):
        ncd.ablate(
            model,
            batches,
            unnamed,
            forward=lambda m, x: (m[:2](x * 0 + 1).detach(), m[2](torch.ones(len(x), 200))),
        )
    with pytest.raises(ncd.NcdError, match="integers"):
        ncd.ablate(model, batches, found, predict=lambda scores: scores.softmax(1)[:, 0])
    with pytest.warns(ncd.NcdWarning, match="only 0% accurate"):
        ncd.ablate(model, batches, found, draws=1, predict=lambda scores: 3 - scores.argmax(1))

    rnn, steps = (
        nn.Sequential(nn.GRU(4, 4, batch_first=True)),
        [(x[:, None], y) for x, y in batches],
    )
    recurrent = ncd.dissect(ncd.record(rnn, steps, "0", classes=CLASSES), CONCEPTS, threshold=0)
    with pytest.raises(ncd.NcdError, match="reads another"):
        ncd.ablate(rnn, steps, recurrent, forward=lambda m, x: m(x)[1][0])


def test_the_untrained_control_refuses_what_would_not_be_untrained(wired):
    model, batches, found = wired
    with pytest.raises(ncd.NcdError, match="gave the trained model"):
        ncd.untrained_control(lambda: model, batches, found)
    nn.utils.parametrizations.weight_norm(model[0])
    with pytest.raises(ncd.NcdError, match="reparametrised"):
        ncd.untrained_control(model, batches, found)


def test_the_report_names_what_passes_in_each_mode(wired, tmp_path):
    model, batches, found = wired
    found.report(tmp_path / "report.html", ablation=ncd.ablate(model, batches, found))
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Setting the detectors of its presence to their mean lowers accuracy" in page
    assert "Setting them to zero also beats chance." in page
