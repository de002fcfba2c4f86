"""The three answers of the manual, on tiny random models."""

import inspect
import re
import textwrap
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch

transformers = pytest.importorskip("transformers")
soundfile = pytest.importorskip("soundfile")

import ncd  # noqa: E402
from examples.pos_tags import treebank  # noqa: E402
from examples.questions import __main__ as questions  # noqa: E402
from examples.questions import answers, batches  # noqa: E402

SIZES = {"hidden_size": 16, "num_attention_heads": 1, "intermediate_size": 16}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "not", "good", "bad", "film", "very"]


def test_the_manual_shows_the_code_that_runs():
    page = (Path(__file__).parents[2] / "docs/questions.md").read_text("utf-8")
    blocks = re.findall(r"```py\n(.*?)```", page, re.S)
    functions = [
        f
        for _, f in inspect.getmembers(answers, inspect.isfunction)
        if f.__module__ == answers.__name__
    ]
    bodies = [textwrap.dedent(inspect.getsource(f).split('"""\n')[1]) for f in functions]
    assert sorted(blocks) == sorted(body[: body.rindex("return")] for body in bodies)
    assert max(block.count("\n") for block in blocks) < 15


def test_voicing_is_read_from_tones(tmp_path):
    matplotlib.use("Agg")
    random, voiced = np.random.default_rng(0), ["M", "N", "NG", "B", "D", "G", "Z"]
    phones = [*voiced, "P", "T", "K", "S", "F"]
    for speaker in "abcd":
        (folder := tmp_path / "corpus" / speaker).mkdir(parents=True)
        order = random.permutation(phones)
        tone = np.isin(order, voiced).repeat(1600) * np.sin(np.arange(19_200) * np.pi / 20)
        soundfile.write(folder / "a.wav", 0.5 * tone + random.normal(0, 0.02, 19_200), 16_000)
        spans = " ".join(f'{i / 10} {(i + 1) / 10} "{name}"' for i, name in enumerate(order))
        head = '"ooTextFile" "TextGrid" 0 1.2 <exists> 1 "IntervalTier" "phones" 0 1.2 12'
        (folder / "a.TextGrid").write_text(f"{head} {spans}".replace(" ", "\n"))
    torch.manual_seed(0)
    small = {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 1}
    config = transformers.Wav2Vec2Config(num_hidden_layers=11, **small, **SIZES)
    transformers.Wav2Vec2Model(config).save_pretrained(tmp_path)
    questions.speech(tmp_path / "corpus", str(tmp_path), out=tmp_path / "out")
    best = ncd.Probes.load(tmp_path / "out/probes.npz").summary("concept").set_index("concept")
    assert best["score"]["consonant:voiced"] > 0.9
    assert best["held_out"]["consonant:voiced"] == "classes and speaker"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **SIZES)
    config.save_pretrained(folder)
    model = transformers.BertForSequenceClassification(config)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def test_negation_has_neurons_to_remove(bert):
    lines = [" ".join(each) for each in np.random.default_rng(0).choice(WORDS[5:], (160, 3))]
    made = batches.sentences(lines, bert[1])
    assert sum(sum(each["negation"]) for each in made) == sum("not" in line for line in lines)
    damage = answers.whether_negation_is_used(bert[0], made, made[:2], "bert.embeddings")
    assert set(damage["concept"]) == {"negation"}


def test_features_of_few_words_detect_their_tags(bert):
    drawn = np.random.default_rng(0).integers(5, 10, (100, 4))
    sentences = [
        treebank.Sentence([WORDS[i] for i in s], s.tolist(), [[""] * 3] * 4) for s in drawn
    ]
    made, options = treebank.batches(sentences, bert[1]), {"groups": treebank.FEATURES}
    table = answers.whether_features_do_better(bert[0], made, made, "bert.embeddings", options)
    assert len(table) == 5
    assert (table["features"] > 0.5).all()
