import numpy as np

import ncd


def answer(names, silent, dissected):
    random, flag = np.random.default_rng(0), np.arange(200) % 2 == 1
    layers = {
        n: random.normal(size=(200, 4)) + 3 * flag[:, None] * (n not in silent) for n in names
    }
    acts = ncd.from_arrays(layers, groups={"flag": flag})
    found = ncd.dissect(acts, ["flag"], layers=dissected)
    return ncd.answers(found, probes=ncd.probe(acts, ["flag"], sizes=[])).loc["flag"]


def test_ranges_follow_the_depth_where_fewer_layers_were_dissected():
    row = answer(["emb", "l1", "l2", "l3", "l4", "l5", "head"], ["head"], ["l3"])
    assert "In layers emb to l5," in row["encoded_answer"]
    assert "In layer l3." in row["detected_answer"]


def test_what_a_long_list_leaves_out_is_counted_in_layers():
    names = list(map(str, range(40)))
    assert "28 to 30 and 6 more" in answer(names, names[3::4], None)["detected_answer"]
