import pytest

from ncd.plot.names import fitted, layer_names

BLOCK = "wav2vec2.encoder.layers.{}.feed_forward.intermediate_dense"


def test_layers_keep_the_part_that_differs():
    names, label = layer_names([BLOCK.format(depth) for depth in range(24)])
    assert list(names.values()) == list(map(str, range(24)))
    assert label == f"layer ({BLOCK.format('*')})"


def test_layers_of_several_kinds_keep_their_numbers():
    kinds = [BLOCK, "wav2vec2.encoder.layers.{}.attention.out_proj"]
    layers = [kind.format(depth) for depth in range(12) for kind in kinds]
    *names, last = layer_names([*layers, "classifier"])[0].values()
    assert (len(set(names)), last) == (24, "classifier")
    assert names[:2] == ["…0…intermediate_dense", "…0.attention.out_proj"]
    assert all(f"…{place // 2}" in name and len(name) <= 24 for place, name in enumerate(names))


@pytest.mark.parametrize("form", ["{0}{1}{0}", "{0} {1} {0}", "+ {0}:{1}:{0} (3)"])
def test_long_names_that_differ_in_the_middle_stay_apart(form):
    labels = fitted(form.format("x" * 30, word) for word in ("cat", "dog", "fox"))
    assert len(set(labels)) == 3
    assert max(map(len, labels)) < 40
