"""Recording on a GPU. Without one, these tests are skipped."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ncd
from tests.capture.nets import LABELS, LENGTHS, MASK, Net, assert_rows, means_alone, unpadded

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.usefixtures("small_bands")
@pytest.mark.parametrize("default", ["cpu", "cuda"])
@pytest.mark.parametrize("stored", [False, True])
def test_rows_equal_a_hand_extraction(stored, default, tmp_path):
    model = nn.Sequential(nn.Conv1d(2, 70, 3), nn.ReLU(inplace=True)).cuda()
    batches = [(torch.randn(4, 2, 9), LABELS) for _ in range(20)]
    with torch.device(default):
        store = tmp_path / "s" if stored else None
        acts = ncd.record(model, batches, ["0", "1"], view="max", store=store)
    expected = torch.cat([model[0](x.cuda()).amax(2) for x, _ in batches]).cpu()
    assert_rows(acts, expected, "0", 1e-4)
    assert_rows(acts, expected.relu(), "1", 1e-4)


def packing(net, x, lengths=None, speaker=None):
    if lengths is None:
        return net.act(net.rnn(x)[0])
    packed = pack_padded_sequence(x + 0 * speaker[:, None, None], lengths, True, False)
    return net.act(pad_packed_sequence(net.rnn(packed)[0], True)[0])


def masking(net, x, lengths=None, speaker=None):
    real = 1 if lengths is None else torch.arange(x.shape[1], device=x.device) < lengths[:, None]
    return net.act(net.rnn(x)[0] * (1 if lengths is None else real[..., None]))


@pytest.mark.parametrize("default", ["cpu", "cuda"])
@pytest.mark.parametrize("run", [packing, masking])
def test_lengths_are_where_the_model_needs_them(run, default):
    model, x = Net(run, rnn=nn.GRU(3, 5, batch_first=True), act=nn.Tanh()), torch.randn(4, 6, 3)
    expected = means_alone(model, "act", unpadded(x))
    batch = {"x": x, "lengths": LENGTHS, "speaker": LABELS, "labels": LABELS}
    with torch.device(default):
        assert_rows(ncd.record(model.cuda(), [batch], "act"), expected, tolerance=1e-3)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_padding_in_every_precision(dtype, where):
    block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    x, labels = torch.randn(4, 6, 8), torch.where(MASK, 1, -100)
    expected = means_alone(block, "norm2", unpadded(x))
    inputs = {"src": x.to(where), "src_key_padding_mask": ~MASK.to(where)}
    block.to("cuda", dtype)
    assert_rows(ncd.record(block, [(inputs, LABELS.to(where))], "norm2"), expected, tolerance=0.05)
    assert len(ncd.record(block, [(inputs, labels.to(where))], "norm2")) == MASK.sum()


def test_an_object_is_moved_by_its_own_method():
    class Hidden:
        __slots__ = ("x",)

        def __init__(self, x):
            self.x = x

        def to(self, device):
            return Hidden(self.x.to(device))

    model, x = Net(lambda net, held: net.fc(held.x), fc=nn.Linear(3, 2)), torch.randn(4, 3)
    expected = model.fc(x)
    assert_rows(ncd.record(model.cuda(), [(Hidden(x), LABELS)], "fc"), expected)


def test_buffers_are_not_copied_on_the_device():
    model = nn.Sequential(nn.Linear(3, 2)).cuda()
    model.register_buffer("table", torch.zeros(2**26, dtype=torch.int8, device="cuda"))
    model(torch.zeros(4, 3, device="cuda"))  # which allocates the libraries' workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ncd.record(model, [(torch.randn(4, 3), LABELS)], "0")
    assert torch.cuda.max_memory_allocated() - before < 2**25


def test_ablation_and_the_untrained_control_agree_with_the_cpu():
    model = nn.Sequential(nn.Linear(4, 30), nn.ReLU(), nn.Linear(30, 4))
    labels = torch.arange(200) % 4
    batches = [(torch.eye(4)[labels] * 3 + torch.randn(200, 4) / 9, labels)]
    concepts = ncd.Concepts.from_sets({"low": [0, 1]}, range(4))
    found = ncd.dissect(ncd.record(model, batches, "1"), concepts)
    on_gpu, state = copy.deepcopy(model).cuda(), torch.cuda.get_rng_state()
    tables = [ncd.ablate(each, batches, found, draws=3) for each in (model, on_gpu)]
    np.testing.assert_allclose(*(table["damage_on"] for table in tables), atol=0.02)
    controls = [ncd.untrained_control(on_gpu, batches, found) for _ in range(2)]
    assert controls[0].equals(controls[1])
    assert torch.equal(state, torch.cuda.get_rng_state())
