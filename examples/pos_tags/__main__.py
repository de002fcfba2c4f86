"""Dissect a transformer on a treebank: `python -m examples.pos_tags FILE.conllu`."""

import random
from pathlib import Path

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
    try:
        tokenizer, network = AutoTokenizer.from_pretrained(model), AutoModel.from_pretrained(model)
    except OSError as error:
        raise ncd.NcdError(f"Cannot load the model {model}: {error}") from error
    batches = treebank.batches(reference, tokenizer)
    acts = ncd.record(network, batches, layer, classes=treebank.TAGS)
    concepts = ncd.Concepts.read(Path(__file__).with_name("traits.csv"))

    rules = {
        "The default": {},
        "The paper's rule": {"method": "median_contrast"},
        "AUROC above 0.75": {"method": "auroc", "threshold": 0.5},
        "Pearson above 0.5": {"threshold": 0.5},
        "Pearson at FDR 0.05": {"fdr": 0.05},
    }
    results = {
        title: ncd.dissect(acts, concepts, min_count=20, seed=seed, **rule)  # type: ignore[arg-type]
        for title, rule in rules.items()
    }
    for title, result in results.items():
        running.show(title, result.summary())
    found = results["Pearson above 0.5"]
    print(f"\n{found}")

    controls = [
        ncd.shuffled_control(found, acts, seed=seed),
        ncd.untrained_control(
            lambda: AutoModel.from_config(network.config), batches, found, repeats=1, seed=seed
        ),
    ]
    stability = ncd.stability(found, acts, seed=seed)
    others = ncd.record(
        network, treebank.batches(held_out, tokenizer), layer, classes=treebank.TAGS
    )
    confirmation = ncd.confirm(found, others)
    running.show("Evidence", running.evidence(found, controls, stability, confirmation))

    def in_context(item: int, position: int) -> str:
        words = reference[item].words
        word = tokenizer(words, is_split_into_words=True, truncation=True).word_ids()[position]
        return " ".join(
            [*words[max(0, word - 4) : word], f"[{words[word]}]", *words[word + 1 : word + 5]]
        )

    out.mkdir(parents=True, exist_ok=True)
    found.save(out / "dissection.ncd")
    found.report(
        out / "report.html",
        title=f"Part-of-speech traits in {model}",
        acts=acts,
        show=in_context,
        stability=stability,
        confirmation=confirmation,
        controls=controls,
    )
    print(f"\nThe dissection and the report are in {out}")


if __name__ == "__main__":
    running.command(main)
