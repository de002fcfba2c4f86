"""Answer one of three questions: `python -m examples.questions --help`."""

import random
from pathlib import Path

from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import ncd
from examples import running
from examples.pos_tags import treebank
from examples.questions import answers, batches

_TRAITS = Path(__file__).parents[1] / "speech_phones/languages/english/traits.csv"


def speech(
    folder: Path,
    model: str = "facebook/wav2vec2-base-960h",
    clips: int = 2,
    out: Path = Path("runs/speech_layers"),
) -> None:
    """In which layer of wav2vec2 do voicing and nasality emerge? Uses `clips` per speaker."""
    running.check_empty(out)
    table = ncd.Concepts.read(_TRAITS).to_frame()[["consonant:voiced", "consonant:nasal"]].dropna()
    traits = ncd.Concepts.from_frame(table)
    own = batches.clips(folder, traits.classes, clips)
    probes = answers.where_traits_emerge(
        running.pretrained(AutoModel, model), own, traits.classes, traits
    )
    print(probes)
    out.mkdir(parents=True, exist_ok=True)
    probes.save(out / "probes.npz")
    running.save(ncd.plot.probe_depth(probes), out / "depth.png")


def negation(
    text: Path,
    model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    layer: str = "distilbert.transformer.layer.2.ffn.activation",
    sentences: int = 1500,
) -> None:
    """Does a sentiment classifier encode negation, and use it? `text` has a sentence per line."""
    lines = sorted({line.strip() for line in ncd.tables.read_text(text).splitlines()} - {""})
    lines = random.Random(0).sample(lines, min(sentences, len(lines)))
    tokenizer, cut = running.pretrained(AutoTokenizer, model), len(lines) // 5
    train, test = (batches.sentences(part, tokenizer) for part in (lines[cut:], lines[:cut]))
    classifier = running.pretrained(AutoModelForSequenceClassification, model)
    answers.whether_negation_is_used(classifier, train, test, layer)


def features(
    conllu: Path,
    model: str = "google-bert/bert-base-multilingual-cased",
    layer: str = "encoder.layer.5",
    sentences: int = 1800,
) -> None:
    """Do the features of a small autoencoder detect parts of speech better than neurons do?"""
    drawn = treebank.read(conllu)
    drawn = random.Random(0).sample(drawn, min(sentences, len(drawn)))
    tokenizer, cut = running.pretrained(AutoTokenizer, model), len(drawn) // 3
    parts = (sorted(part, key=lambda each: len(each.words)) for part in (drawn[cut:], drawn[:cut]))
    train, test = (treebank.batches(part, tokenizer) for part in parts)
    options = {"classes": treebank.TAGS, "groups": treebank.FEATURES}
    answers.whether_features_do_better(
        running.pretrained(AutoModel, model), train, test, layer, options
    )


if __name__ == "__main__":
    running.command(speech, negation, features)
