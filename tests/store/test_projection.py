import copy
import gc
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import NMF, PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ncd
from tests.store.autoencoders import KINDS, Top, features_of, made

RANDOM = np.random.default_rng(0)
LABELS = np.arange(400) % 8
X = (np.eye(8, 12)[LABELS] * 3 + RANDOM.random((400, 12))).astype(np.float32)
W = RANDOM.normal(size=(12, 5))
LOW = ncd.Concepts.from_sets({"low": range(4)}, range(8))


@pytest.fixture
def acts():
    return ncd.from_arrays({"a": X, "b": X[:, :3]}, LABELS, groups={"odd": LABELS % 2})


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, pd.DataFrame, np.ndarray.tolist])
def test_a_matrix_in_any_form_gives_products_and_one_fingerprint(acts, form):
    own = acts.project({"a": form(W)})
    np.testing.assert_allclose(own["a"], X @ W, atol=1e-5)
    assert own.layers == ["a"]
    assert own.provenance.bases == acts.project({"a": W.astype("f4")}).provenance.bases


def test_names_selections_and_annotations_carry_over(acts, tmp_path):
    frame = pd.DataFrame(np.eye(12)[:, [0, 7]], columns=["zero", "seven"])
    chosen = acts.select(np.arange(400) % 3 > 0)
    own = chosen.project({"b": None, "a": frame.sort_values("seven")}).without([0])
    rows = np.flatnonzero(np.arange(400) % 3)[1:]
    np.testing.assert_array_equal(own["a"], X[rows][:, [0, 7]])
    np.testing.assert_array_equal(own["b"], X[rows, :3])
    assert own["a"]["feature"].values.tolist() == ["zero", "seven"]
    assert own.samples.equals(chosen.without([0]).samples)
    found = ncd.dissect(own, ["odd"], permutations=0)
    expected = [np.corrcoef(X[rows, unit], LABELS[rows] % 2)[0, 1] for unit in (0, 7)]
    np.testing.assert_allclose(found.scores.values[:2, 0], expected, atol=1e-5)
    found.save(tmp_path / "found.ncd")
    loaded = ncd.load(tmp_path / "found.ncd")
    assert loaded.detectors["feature"].tolist()[:3] == ["zero", "seven", ""]
    assert loaded.provenance.bases == own.provenance.bases


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "basis", [PCA(4), PCA(4, whiten=True), NMF(4), make_pipeline(StandardScaler(), PCA(4))], ids=str
)
def test_transformers_give_what_they_transform(acts, basis, dtype):
    own = acts.project({"a": basis.fit(X.astype(dtype))})
    np.testing.assert_allclose(own["a"], basis.transform(X.astype(dtype)), atol=1e-4)
    same = acts.project({"a": pickle.loads(pickle.dumps(basis))}).provenance.bases
    other = acts.project({"a": basis.fit(X[::2].astype(dtype))}).provenance.bases
    assert same == own.provenance.bases != other


@pytest.mark.parametrize("kind", KINDS)
def test_an_autoencoder_gives_its_features_and_is_left_as_found(acts, kind):
    coder = made(kind, 12, 70).train()
    weights, attributes = copy.deepcopy(coder.state_dict()), set(vars(coder))
    own = acts.project({"a": coder})
    assert coder.training
    assert set(vars(coder)) == attributes
    assert all(each.grad is None and each.requires_grad for each in coder.parameters())
    torch.testing.assert_close(coder.state_dict(), weights)
    assert acts.project({"a": coder.eval()}).provenance.bases == own.provenance.bases
    np.testing.assert_allclose(own["a"], features_of(coder, torch.tensor(X), 70), atol=1e-5)
    found = ncd.dissect(own, LOW, permutations=0)
    assert found.settings["method"] == "pearson"
    assert "blind to sparse features" in " ".join(found.notes)


def test_sparse_features_are_kept_sparsely_and_score_as_dense_ones_do():
    values, labels = np.tile(X, (22, 1)), np.tile(LABELS, 22)
    coder, keep = made("top", 12, 200), np.arange(len(labels)) % 50 > 0
    own = ncd.from_arrays({"a": values}, labels).select(keep).project({"a": coder})
    features = features_of(coder, torch.tensor(values), 200).numpy()
    assert own.nbytes < features.nbytes / 10
    plain = ncd.from_arrays({"a": features}, labels).select(keep)
    first, second = (ncd.dissect(a, LOW, method="pearson", permutations=0) for a in (own, plain))
    np.testing.assert_allclose(first.scores, second.scores, atol=1e-5)


def test_dense_features_spill_and_sparse_ones_are_refused_past_the_budget(acts):
    wide = RANDOM.normal(size=(12, 3000))
    with ncd.memory_budget("8MB"):
        own = acts.project({"a": wide})
        with pytest.raises(ncd.LimitError, match="sparse features of layer 'a'"):
            acts.project({"a": Top(12, 8000, k=1500)})
    gc.collect()
    assert own.nbytes < 10_000
    np.testing.assert_allclose(own["a"], X @ wide, atol=1e-5)


def test_other_bases_do_not_belong_together(acts, tmp_path):
    first, second = acts.project({"a": np.eye(12)}), acts.project({"a": np.eye(12)[::-1]})
    found = ncd.dissect(first, LOW, threshold=0.1, permutations=0)
    assert ncd.compare(found, acts.project({"a": np.eye(12)}))["dice"] == 1
    for other in (second, acts.project({"a": None})):
        for call in (ncd.compare, ncd.confirm, ncd.Dissection.embed):
            with pytest.raises(ncd.NcdError, match="other bases"):
                call(found, other)
        with pytest.raises(ncd.NcdError, match="other bases"):
            ncd.track([found, ncd.dissect(other, LOW, threshold=0.1, permutations=0)])
    with pytest.raises(ncd.NcdError, match="other bases"):
        found.report(tmp_path / "report.html", acts=second)
    with pytest.raises(ncd.NcdError, match="features of a basis"):
        ncd.untrained_control(torch.nn.Linear(1, 1), [], found)
    assert ncd.compare(found, second, allow="bases").attrs["allowed"] == "bases"


@pytest.mark.parametrize(
    ("bases", "message"),
    [
        (W, "layer name: basis"),
        ({"c": W}, "no recorded layer"),
        ({"a": W.T}, "Transpose it"),
        ({"a": W[:, 0]}, "12 × features"),
        ({"a": W * np.nan}, "NaN or infinite"),
        ({"a": "pca"}, "not str"),
        ({"a": PCA(2)}, "not fitted"),
        ({"b": Top(12, 20)}, "fails on its 3 units"),
    ],
)
def test_bad_bases_are_refused(acts, bases, message):
    with pytest.raises(ncd.NcdError, match=message):
        acts.project(bases)
