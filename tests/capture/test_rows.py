"""An item's rows are found wherever the model puts them, and must be its own."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import ncd
from tests.capture.nets import LABELS, Net, assert_rows, by_hand, count_passes

pytestmark = pytest.mark.filterwarnings("error::ncd.NcdWarning")


@pytest.mark.parametrize("check_rows", [True, False])
@pytest.mark.parametrize("frames", [4, 3])
@pytest.mark.parametrize(
    "fold",
    [
        lambda x: x.flatten(0, 1),
        lambda x: x.transpose(0, 1).flatten(0, 1),
        lambda x: torch.cat([x.flatten(0, 1), 2 * x.flatten(0, 1)]),
    ],
    ids=["by item", "by frame", "twice"],
)
def test_frames_folded_into_the_batch(fold, frames, check_rows):
    model = Net(lambda net, x: net.conv(fold(x)), conv=nn.Conv2d(4, 4, 1))
    clips = [torch.randn(items, frames, 4, 4, 4) for items in (4, 2, 1)]
    batches = [(x, LABELS[: len(x)]) for x in clips]
    acts = ncd.record(model, batches, "conv", view="max", check_rows=check_rows)
    alone = [model(clip[None]).amax((0, 2, 3)) for clip in torch.cat(clips)]
    assert_rows(acts, torch.stack(alone))


def test_a_fold_that_first_shows_in_a_later_batch():
    def run(net, x):
        return net.fc(x.unflatten(1, (-1, 4)).transpose(0, 1).flatten(0, 1))

    model, batches = Net(run, fc=nn.Linear(3, 5)), [torch.randn(4, n, 3) for n in (4, 8, 12)]
    acts = ncd.record(model, [(x, LABELS) for x in batches], "fc")
    assert_rows(acts, torch.cat([model.fc(x).mean(1) for x in batches]))


def test_items_that_are_alike_at_first_do_not_settle_anything():
    model = Net(lambda net, x: net.act(x - x.mean(0)), act=nn.Tanh())
    with pytest.raises(ncd.NcdError, match="statistics"):
        ncd.record(model, [(torch.ones(4, 3), LABELS), (torch.randn(4, 3), LABELS)], "act")


@pytest.mark.parametrize(
    "arrange",
    [lambda x: x, lambda x: x.transpose(1, 2), lambda x: x.transpose(1, 2).flatten(0, 1)],
    ids=["last", "second", "folded"],
)
def test_heads_are_units(arrange):
    def run(net, x):
        return net.act(arrange(net.fc(x).unflatten(2, (4, 4))))

    model, x = Net(run, fc=nn.Linear(3, 16), act=nn.Tanh()), torch.randn(4, 5, 3)
    labels = torch.randint(2, (4, 5))
    assert_rows(ncd.record(model, [(x, LABELS)], "act"), model.fc(x).tanh().mean(1))
    assert_rows(ncd.record(model, [(x, labels)], "act"), model.fc(x).tanh().flatten(0, 1))


@pytest.mark.parametrize("mix", [torch.matmul, lambda x, a: torch.einsum("nctv,vw->nctw", x, a)])
def test_mixing_positions_does_not_make_them_units(mix):
    joints = torch.rand(7, 7)
    model = Net(lambda net, x: net.act(mix(net.c(x), joints)), c=nn.Conv2d(3, 7, 1), act=nn.ReLU())
    x = torch.randn(4, 3, 7, 7)
    assert_rows(ncd.record(model, [(x, LABELS)], "act"), model(x).mean((2, 3)))


def test_a_layer_that_runs_along_tokens_needs_its_layout_but_the_stream_after_it_does_not():
    def run(net, x):
        x = net.embed(x)
        return net.act(x + net.mix(x.mT).mT)

    model = Net(run, embed=nn.Linear(3, 5), mix=nn.Linear(5, 5), act=nn.Tanh())
    x = torch.randn(4, 5, 3)
    assert_rows(ncd.record(model, [(x, LABELS)], "act"), model(x).mean(1))
    with pytest.raises(ncd.NcdError, match="does not settle"):
        ncd.record(model, [(x, LABELS)], "mix")


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda x: x / x.abs().max(), "statistics"),
        (lambda x: functional.batch_norm(x, None, None, training=True), "statistics"),
        (lambda x: x + 1e-2 * x.roll(1, 0), "rest of its batch|do not follow"),
        (lambda x: x[x[:, 0].argsort()], "do not follow their items"),
        (lambda x: functional.dropout(x, 0.05), "random even in eval mode"),
        (lambda x: x[:, torch.randperm(6)], "random even in eval mode"),
    ],
)
def test_rows_that_depend_on_the_batch_or_on_chance_are_refused(run, cause):
    model, x = Net(lambda net, x: net.act(run(x)), act=nn.Tanh()), torch.randn(40, 6)
    batches = [(x[x[:, 0].argsort()], torch.arange(40) % 2)]  # as a sorting model would have it
    with pytest.raises(ncd.NcdError, match=f"({cause}).*check_rows=False"):
        ncd.record(model, batches, "act")
    assert len(ncd.record(model, batches, "act", check_rows=False)) == 40


@pytest.mark.parametrize(
    "turn",
    [
        lambda x: x.flip(1),
        lambda x: x.roll(1, 1),
        lambda x: x[:, [0, 1, 3, 2, 4, 5, 6, 7, 8]],
        lambda x: torch.eye(9).flip(0) @ x,
        lambda x: torch.from_numpy(x.numpy()[:, ::-1].copy()),
    ],
)
def test_positions_in_another_order_than_their_labels(turn):
    model, x = Net(lambda net, x: net.fc(turn(x)), fc=nn.Linear(3, 5)), torch.randn(4, 9, 3)
    with pytest.raises(ncd.NcdError, match=r"another order.*check_rows=False"):
        ncd.record(model, [(x, torch.randint(2, (4, 9)))], "fc")
    assert_rows(ncd.record(model, [(x, LABELS)], "fc"), model.fc(x).mean(1))


def test_positions_whose_order_is_restored_or_stretched():
    def run(net, x):
        return net.act(functional.interpolate(net.conv(x.mT.flip(2)).flip(2).mT, scale_factor=2))

    model = Net(run, conv=nn.Conv2d(3, 5, 2, 2), act=nn.Tanh())
    x, labels = torch.randn(4, 3, 6, 6), torch.randint(2, (4, 6, 6))
    assert_rows(ncd.record(model, [(x, labels)], "act"), model(x).movedim(1, -1).flatten(0, 2))
    with pytest.raises(ncd.NcdError, match="another order"):
        ncd.record(model, [(x, labels)], "conv", view="pixels")


def test_a_class_mask_on_patch_tokens_among_others():
    def run(net, x):
        others = net.others.weight.expand(len(x), -1, -1)
        return net.act(torch.cat([others[:, :1], net.patches(x).flatten(2).mT, others[:, 1:]], 1))

    model = Net(run, patches=nn.Conv2d(3, 5, 2, 2), others=nn.Embedding(3, 5), act=nn.Tanh())
    batches = [
        (torch.randn(4, 3, *size), torch.randint(3, (4, *size))) for size in ((4, 8), (6, 4))
    ]
    acts = ncd.record(model, batches, "act", view="pixels")
    assert_rows(acts, torch.cat([model(x)[:, 1:-2].flatten(0, 1) for x, _ in batches]))
    assert (
        acts.codes.tolist() == torch.cat([y[:, 1::2, 1::2].flatten() for _, y in batches]).tolist()
    )


@pytest.mark.parametrize("sizes", [(4, 1), (1, 4), (1, 1)])
def test_a_batch_of_one_that_the_model_squeezes(sizes):
    model = Net(lambda net, x: net.fc(x.mean(2).squeeze()), fc=nn.Linear(3, 5))
    batches = [(torch.randn(size, 3, 2), LABELS[:size]) for size in sizes]
    assert_rows(ncd.record(model, batches, "fc"), model(torch.cat([x for x, _ in batches])))


def test_a_model_that_takes_one_size_of_batch():
    model, x = Net(lambda net, x: net.fc(x.view(4, 2, 3)), fc=nn.Linear(3, 5)), torch.randn(4, 6)
    assert_rows(ncd.record(model, [(x, LABELS)], "fc"), model(x).mean(1))


def test_an_input_that_all_items_share_and_that_has_their_number():
    model = Net(lambda net, x, table: net.act(x @ table), act=nn.Tanh())
    x, table = torch.randn(4, 4), torch.randn(4, 3)
    assert_rows(ncd.record(model, [((x, table), LABELS)], "act"), model(x, table))


@pytest.mark.parametrize("error", [RuntimeError("lost the card"), torch.OutOfMemoryError("full")])
@pytest.mark.parametrize("when", range(1, 7))
def test_an_error_in_a_trial_is_not_swallowed(error, when):
    def run(net, x):
        if len(passes) == when + 1:
            raise error
        return net.fc(x)

    model = Net(run, fc=nn.Linear(3, 5))
    passes = count_passes(model)
    with pytest.raises(type(error), match=str(error)):
        ncd.record(model, [(torch.randn(4, 3), LABELS)], "fc")


def test_inputs_that_cannot_be_split_are_recorded_only_unchecked():
    model, x = Net(lambda net, name: net.fc(x), fc=nn.Linear(3, 5)), torch.randn(4, 3)
    with pytest.raises(ncd.NcdError, match=r"no input has an entry for each.*check_rows=False"):
        ncd.record(model, [("file.h5", LABELS)], "fc")
    assert_rows(ncd.record(model, [("file.h5", LABELS)], "fc", check_rows=False), model.fc(x))


@pytest.mark.parametrize("check_rows", [True, False])
def test_the_pass_stops_after_the_last_layer(check_rows):
    def run(net, x):
        try:
            hidden = net.fc(x)
        except Exception:
            hidden = x
        return net.head(hidden)

    model, x = Net(run, fc=nn.Linear(3, 3), head=nn.ReLU(inplace=True)), torch.randn(4, 3)
    passes = count_passes(model.head)
    acts = ncd.record(model, [(x, LABELS)] * 20, "fc", check_rows=check_rows)
    assert len(passes) <= 2
    assert_rows(acts, model.fc(x).repeat(20, 1))


def test_the_pass_goes_on_where_stopping_would_change_the_next_one():
    def run(net, x):
        net.depth += 1
        hidden = net.fc(x * net.depth)
        net.depth -= 1
        return hidden

    model, x = Net(run, fc=nn.Linear(3, 3)), torch.randn(4, 3)
    model.depth = 0
    assert_rows(ncd.record(model, [(x, LABELS)] * 3, "fc"), model.fc(x).repeat(3, 1))


def test_a_module_that_runs_more_often_on_a_longer_input_is_noticed():
    model = Net(lambda net, x: [net.fc(part) for part in x.split(5, 1)], fc=nn.Linear(3, 2))
    with pytest.raises(ncd.NcdError, match="1 times on the first batch and 2 times"):
        ncd.record(model, [(torch.randn(4, n, 3), LABELS) for n in (5, 3, 7)], "fc")


def test_a_model_that_fails_after_the_layer_is_recorded_and_says_so(caplog):
    model, x = nn.Sequential(nn.Linear(3, 5), nn.Linear(9, 2), nn.ReLU()), torch.randn(4, 3)
    assert_rows(ncd.record(model, [(x, LABELS)] * 2, "0"), by_hand(model[:1], "0", x).repeat(2, 1))
    assert "cannot be multiplied" in caplog.text
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ncd.record(model, [(x, LABELS)], ["0", "2"])
