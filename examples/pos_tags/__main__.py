"""Dissect a transformer on a treebank: `python -m examples.pos_tags FILE.conllu`."""

import random
from pathlib import Path
from typing import Any

import typer
from transformers import AutoModel, AutoTokenizer

import ncd
from examples import running
from examples.pos_tags import treebank

LAYERS = [f"encoder.layer.{index}.intermediate" for index in (1, 5, 9)]


def main(
    conllu: Path,
    model: str = "google-bert/bert-base-multilingual-cased",
    layer: list[str] = LAYERS,
    out: Path = Path("runs/pos_tags"),
    sentences: int = typer.Option(1200, min=3),
    seed: int = 0,
) -> None:
    """Dissect on two thirds of some random sentences, and confirm on the other third."""
    running.check_empty(out)
    drawn = treebank.read(conllu)
    drawn = random.Random(seed).sample(drawn, min(sentences, len(drawn)))
    # Sentences of like length share a batch, so that little is spent on padding.
    held_out, reference = (
        sorted(part, key=lambda sentence: len(sentence.words))
        for part in (drawn[: len(drawn) // 3], drawn[len(drawn) // 3 :])
    )
    tokenizer, network = (running.pretrained(kind, model) for kind in (AutoTokenizer, AutoModel))
    batches = treebank.batches(reference, tokenizer)
    options: dict[str, Any] = {"classes": treebank.TAGS, "groups": treebank.FEATURES}
    acts = ncd.record(network, batches, layer, **options)

    # A word has a tense because it is a verb, so the features are no confounds of these traits.
    table = Path(__file__).with_name("traits.csv")
    traits = ncd.dissect(acts, table, exempt=treebank.FEATURES, min_count=20, seed=seed)
    running.show("Traits of parts of speech", traits.summary())
    # An item is a sentence, so the test moves whole sentences.
    plain = ncd.dissect(acts, treebank.FEATURES, min_count=20, seed=seed)
    running.show("Features", plain.summary())
    # Past forms are mostly participles, so a neuron for a part of speech could pass for one.
    found = ncd.dissect(acts, treebank.FEATURES, within="label", min_count=20, seed=seed)
    print(f"\n{found}")

    controls = [
        ncd.shuffled_control(found, acts, seed=seed),
        ncd.untrained_control(
            lambda: AutoModel.from_config(network.config), batches, found, repeats=1, seed=seed
        ),
    ]
    stability = ncd.stability(found, acts, seed=seed)
    others = ncd.record(network, treebank.batches(held_out, tokenizer), layer, **options)
    confirmation = ncd.confirm(found, others)
    running.show("Evidence", running.evidence(found, controls, stability, confirmation))

    def in_context(item: int, _position: int) -> list[str]:
        return tokenizer(reference[item].words, is_split_into_words=True, truncation=True).tokens()

    out.mkdir(parents=True, exist_ok=True)
    found.save(out / "dissection.ncd")
    found.report(
        out / "report.html",
        title=f"Number, tense and gender in {model}",
        acts=acts,
        show=in_context,
        stability=stability,
        confirmation=confirmation,
        controls=controls,
    )
    print(f"\nThe dissection and the report are in {out}")


if __name__ == "__main__":
    running.command(main)
