"""Each way in which a model can make hooks silently wrong. Expected values come from running it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import ncd
from tests.capture.nets import assert_same_rows

pytestmark = pytest.mark.filterwarnings("error::ncd.NcdWarning")
LABELS = torch.arange(6) % 2


class Reuse(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(4, 5), nn.Linear(5, 3), nn.Linear(3, 2)
        self.relu, self.spare = nn.ReLU(inplace=True), nn.ModuleList([nn.ReLU()])

    def forward(self, x):
        return self.fc3(functional.tanh(self.relu(self.fc2(self.relu(self.fc1(x))))))


def test_in_place_operations_reused_modules_and_inputs():
    model, x = Reuse(), torch.randn(6, 4)
    acts = ncd.record(model, [(x, LABELS)] * 2, ["fc1", "relu", "fc3:input", ":output"])
    x = x.repeat(2, 1)
    first = model.fc1(x)
    assert acts.layers == ["fc1", "relu#0", "relu#1", "fc3:input", ":output"]
    assert_same_rows(acts, first, "fc1")
    assert_same_rows(acts, first.relu(), "relu#0")
    assert_same_rows(acts, model.fc2(first.relu()).relu(), "relu#1")
    assert_same_rows(acts, model.fc2(first.relu()).relu().tanh(), "fc3:input")
    assert_same_rows(acts, model(x), ":output")
    assert ncd.record(model, [(x[:6], LABELS)], "relu#1").layers == ["relu#1"]


def test_a_model_that_changes_its_input_in_place_sees_it_fresh():
    model, x = nn.Sequential(nn.LeakyReLU(0.5, inplace=True)), torch.randn(6, 4)
    assert_same_rows(
        ncd.record(model, [(x.clone(), LABELS)], "0"), functional.leaky_relu(x, 0.5), "0"
    )


def test_list_layers():
    table = ncd.list_layers(Reuse(), (torch.randn(6, 4), LABELS))
    assert table.values.tolist() == [
        ["fc1", "Linear", (6, 5), 1, True],
        ["relu#0", "ReLU", (6, 5), 2, False],
        ["fc2", "Linear", (6, 3), 1, True],
        ["relu#1", "ReLU", (6, 3), 2, False],
        ["fc3", "Linear", (6, 2), 1, True],
    ]
    assert ncd.list_layers(Reuse(), torch.randn(6, 4))["name"].equals(table["name"])


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("fc_1", "Did you mean 'fc1'"),
        ("conv*", "no layer 'conv"),
        ("spare", "never ran.*'spare'"),
        (["fc1", "spare.0"], "never ran.*'spare.0'"),
        ("relu#2", "not called that often"),
        ("fc1:output.1", "no such tensor"),
        ([], "at least one"),
    ],
)
def test_a_wrong_layer_fails_on_the_first_batch_and_leaves_nothing(layers, message, tmp_path):
    def batches():
        yield torch.randn(6, 4), LABELS
        pytest.fail("a second batch was read")

    with pytest.raises(ncd.NcdError, match=message):
        ncd.record(Reuse(), batches(), layers, store=tmp_path / "run.zarr")
    assert not list(tmp_path.iterdir())


def test_layers_whose_hooks_cannot_fire():
    block, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(6, 5, 8)
    with pytest.raises(ncd.NcdError, match=r"self_attn\.out_proj"):
        ncd.record(block, [(x, LABELS)], "self_attn.out_proj")
    with pytest.warns(ncd.NcdWarning, match="out_proj"):
        assert "linear1" in ncd.record(block, [(x, LABELS)], "*").layers


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_refused():
    x = torch.randn(6, 8)
    with pytest.raises(ncd.NcdError, match="'0' is TorchScript"):
        ncd.record(torch.jit.script(nn.Sequential(nn.Linear(8, 2))), [(x, LABELS)], "0")


def test_a_module_that_stops_running_is_an_error():
    batches = [(torch.ones(6, 4), LABELS), (torch.zeros(6, 4), LABELS)]
    with pytest.raises(ncd.NcdError, match="0 times on a later one"):
        ncd.record(Reuse(), batches, "fc1", forward=lambda m, x: m(x) if x.any() else None)


def test_nested_outputs_go_by_type():
    model, x = nn.Sequential(nn.LSTM(4, 3, batch_first=True)), torch.randn(6, 5, 4)
    acts = ncd.record(model, [(x, LABELS)], ["0", "0:output.1.1"])
    output, (_, cell) = model(x)
    assert_same_rows(acts, output.mean(1), "0")
    assert_same_rows(acts, cell[0], "0:output.1.1")

    class Named(nn.Module):
        def forward(self, x):
            return {"loss": None, "hidden": (x + 1, x + 2)}

    acts = ncd.record(nn.Sequential(Named()), [(x[:, 0], LABELS)], ["0", "0:output.hidden.1"])
    assert_same_rows(acts, x[:, 0] + 1, "0")
    assert_same_rows(acts, x[:, 0] + 2, "0:output.hidden.1")


def test_the_transformer_fast_path_is_off_while_recording():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(6, 5, 8), torch.arange(5) >= torch.tensor([5, 4, 3, 2, 5, 1])[:, None]
    batch = {"src": x, "src_key_padding_mask": padding, "labels": LABELS}
    acts = ncd.record(model, [batch], ["layers.1", "layers.0.linear1"])
    alone = [model(item[None, ~pads]).mean(1) for item, pads in zip(x, padding, strict=True)]
    assert_same_rows(acts, torch.cat(alone), "layers.1", tolerance=1e-5)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(
    "wrapper", ["compiled", "compiled in place", "compiled inside", "DP", "DDP"]
)
def test_wrapped_models_take_plain_names(wrapper):
    model, x = (
        nn.Sequential(nn.Sequential(nn.Linear(4, 5), nn.ReLU()), nn.Linear(5, 2)),
        torch.randn(6, 4),
    )
    expected, wrapped = model[0](x), model
    if wrapper == "compiled":
        wrapped = torch.compile(model, backend="eager")
    elif wrapper == "compiled in place":
        model.compile(backend="eager")
    elif wrapper == "compiled inside":
        model[0] = torch.compile(model[0], backend="eager")
    else:
        wrapped = (nn.DataParallel if wrapper == "DP" else nn.parallel.DistributedDataParallel)(
            model
        )
    with torch.no_grad():
        wrapped.eval()(x)
    assert_same_rows(ncd.record(wrapped, [(x, LABELS)] * 2, "0.1"), expected.repeat(2, 1), "0.1")
    assert ncd.record(wrapped, [(x, LABELS)], "module.0.1").layers == ["0.1"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_are_stored_as_float32_and_pool_without_overflow(dtype):
    model, x = nn.Sequential(nn.Conv1d(2, 3, 1)).to(dtype), 9000 + torch.randn(6, 2, 400)
    acts = ncd.record(model, [(x, LABELS)], "0")
    assert acts["0"].dtype == np.float32
    assert_same_rows(acts, model(x.to(dtype)).double().mean(2), "0", tolerance=1e-2)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_exactly_as_it_was_found(fails):
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.ReLU())
    model[0].eval()
    theirs = model[3].register_forward_hook(lambda *_: None)
    before, x = copy.deepcopy(model), torch.randn(6, 4)
    batches = [(x, LABELS), (x[:, :2] if fails else x, LABELS)]
    if fails:
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            ncd.record(model, batches, ["3", "3:input"])
    else:
        assert_same_rows(
            ncd.record(model, batches, ["3", "3:input"]), before.eval()(x.repeat(2, 1)), "3"
        )
    assert [each.training for each in model.modules()] == [True, False, True, True, True]
    assert list(model[3]._forward_hooks) == [theirs.id]
    assert not any(each._forward_pre_hooks for each in model.modules())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.is_grad_enabled()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_and_shuffling_keep_each_row_with_its_item(simulated):
    ncd.profile(simulated.acts)
    x, y = torch.randn(50, 4), torch.arange(50) % 3
    loader = DataLoader(
        TensorDataset(x, y), 8, shuffle=True, num_workers=2, multiprocessing_context="fork"
    )
    acts = ncd.record(nn.Sequential(nn.Identity()), loader, "0")
    items = acts.samples["item"].tolist()
    assert items != sorted(items) == list(range(50))
    assert_same_rows(acts, x[items], "0")
    assert acts.codes.tolist() == y[items].tolist()


def test_batches_of_every_form_keep_labels_and_groups_with_their_rows():
    class Two(nn.Module):
        def forward(self, a, b):
            return a - b

    a, b, names = torch.randn(6, 3), torch.randn(6, 3), ["x", " e\u0301", "x", "é", "x", "x"]
    speaker = list("pqpqpq")
    for batch in (
        ((a, b), names, {"speaker": speaker}),
        (
            {"b": b.numpy(), "a": a.double().numpy()},
            np.array(names),
            {"speaker": speaker, "other": 1},
        ),
        {"b": b, "a": a, "label": names, "speaker": speaker},
    ):
        acts = ncd.record(Two(), iter([batch]), ":output", groups="speaker")
        assert_same_rows(acts, a - b, ":output")
        assert acts.samples.to_dict("list") == {
            "label": list("xéxéxx"),
            "speaker": speaker,
            "item": list(range(6)),
            "position": [-1] * 6,
        }


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (torch.ones(6, 4), r"\(inputs, labels\)"),
        ({"x": torch.ones(6, 4)}, "'labels' or 'label'"),
        ((torch.ones(4), 1), "single label"),
        ((torch.ones(6, 4), LABELS[:5]), "labels for 5 items"),
        ((torch.ones(6, 4), LABELS + 0.5), "0.5 is neither"),
        ((torch.ones(6, 4), LABELS + 1), "A label is 2"),
        ((torch.ones(6, 4), LABELS * 0 - 100), "no labelled sample"),
        ((torch.ones(6, 4), functional.one_hot(LABELS)), "one-hot"),
        ((torch.ones(6, 4), list("ababaB")), "Did you mean 'b'"),
        ((torch.ones(6, 4), [*"ababa", None]), "missing"),
        ((torch.ones(6, 4), LABELS, {"s": [1, 2]}), "Group 's' has the shape"),
        ((torch.ones(6, 4), LABELS, {"item": LABELS}), "cannot be named 'item'"),
    ],
)
def test_bad_batches_are_refused(batch, message):
    with pytest.raises(ncd.NcdError, match=message):
        ncd.record(Reuse(), [batch], "fc1", classes=["a", "b"])


def test_layers_that_never_ran_are_named_in_one_warning():
    model = nn.Sequential(nn.ReLU(), nn.Tanh())
    model[0].spare, model[1].spare = nn.ReLU(), nn.ReLU()
    with pytest.warns(ncd.NcdWarning, match="'0.spare', '1.spare'\\. ") as caught:
        acts = ncd.record(model, [torch.ones(2, 3)], ["0*", "1*", "*"])
    assert (len(caught), acts.layers) == (1, ["0", "1"])
