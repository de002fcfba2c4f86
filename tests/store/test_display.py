"""What recordings show at a prompt, in a notebook, and to tab completion."""

import pickle
import re
import rlcompleter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ncd

NAME = "wav2vec2.encoder.layers.{}.feed_forward.intermediate_act_fn"
HOSTILE = "<script>$x$\x1b[2J"


def deep(layers):
    classes = [f"great white shark, man-eater {number}" for number in range(1000)]
    values = np.broadcast_to(np.float32(0), (1000, 3072))
    return ncd.from_arrays({NAME.format(n): values for n in range(layers)}, classes)


def completions(value):
    completer = rlcompleter.Completer({"value": value})
    return {each.removeprefix("value.").rstrip("()") for each in completer.attr_matches("value.")}


def test_a_real_model_prints_whole_names_within_a_screen():
    text = repr(deep(24))
    assert all(f"{NAME.format(n)} " in text for n in range(24))
    assert "1,000 classes: 'great white shark, man-eater 0'" in text
    assert max(map(len, text.splitlines())) <= 100
    text = repr(deep(300))
    assert len(text.splitlines()) < 25
    assert all(part in text for part in ("300 layers", "284 more", NAME.format(299)))


def test_names_stay_text_and_no_value_is_read(tmp_path):
    batch = ({HOSTILE: np.ones((2, 900))}, [HOSTILE, "b"], {HOSTILE: [1, 2], "key": [0, 0]})
    ncd.write_arrays([batch], tmp_path / "s", annotations={"key": [HOSTILE]})
    acts, several = ncd.open(tmp_path / "s"), ncd.open_by_grid(tmp_path / "s")
    (tmp_path / "s").rename(tmp_path / "moved")
    for each in (acts, several):
        assert "\x1b" not in repr(each)
        assert each._repr_html_().count("&lt;script&gt;") == repr(each).count("<script>") == 4
    assert "<script>" not in acts[HOSTILE]._repr_html_()
    assert "(sample: 2, unit: 900)" in repr(acts[HOSTILE])


def test_features_are_not_called_units():
    acts = ncd.from_arrays({"a": np.eye(3), "b": np.eye(3)})
    assert re.search(
        r"a +2 features\n +b +3 units", repr(acts.project({"a": np.eye(3, 2), "b": None}))
    )


@pytest.mark.parametrize("store", [None, "grids"])
def test_several_grids_are_a_list_that_tells_them_apart(tmp_path, store):
    model = nn.Sequential(nn.Conv2d(1, 3, 1), nn.MaxPool2d(2))
    options = {"view": "positions", "store": store and tmp_path / store}
    made = ncd.record_by_grid(model, [torch.rand(2, 1, 4, 6)], "*", **options)
    assert isinstance(made, list)
    for text in (repr(made), made._repr_html_(), repr(pickle.loads(pickle.dumps(made)))):
        assert re.findall(r"grid of (\w+)", text) == ["4x6", "2x3"]


def test_tab_completion_offers_what_the_manual_lists():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text("utf-8")
    members = re.search(r"ncd\.Activations\s+options:\s+members: \[(.*?)]", manual, re.DOTALL)[1]
    acts = ncd.from_arrays({"fc": [[1]]})
    attributes = {"codes", "classes", "groups", "provenance"}
    assert completions(acts) == {*re.findall(r"\w+", members), *attributes}
    assert acts._ipython_key_completions_() == ["fc"]
    helpers = {"from_word_ids", "from_intervals", "from_mask", "frame_count"}
    assert completions(ncd.labels) == {"DROP", *helpers}
