"""The three answers, as the manual shows them."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

import ncd
from examples.questions.autoencoder import trained_autoencoder


def where_traits_emerge(
    wav2vec2: Any, clips: Any, phones: Sequence[str], traits: ncd.Concepts
) -> ncd.Probes:
    """In which layer do voicing and nasality emerge?"""
    layers = ["feature_extractor", "encoder.layers.?", "encoder.layers.1?"]
    acts = ncd.record(wav2vec2, clips, layers, classes=phones, groups=["speaker"])
    probes = ncd.probe(acts, traits, by="speaker", sizes=[1, 16])
    print(probes.summary("layer").pivot_table("score", "layer", "concept", sort=False))
    nasality = traits.to_frame()["consonant:nasal"].map({1: "nasal", 0: "oral"}).to_dict()
    merged = ncd.probe(acts.relabel(nasality), ["label"], by="speaker", sizes=[])
    print(merged.summary().query("concept == 'label:nasal'")[["layer", "score", "low", "high"]])
    return probes


def whether_negation_is_used(classifier: Any, train: Any, test: Any, layer: str) -> pd.DataFrame:
    """Does a sentiment classifier encode negation, and use it?"""
    acts = ncd.record(classifier, train, layer, groups=["negation"])
    print(ncd.probe(acts, ["negation"]))
    found = ncd.dissect(acts, ["negation"])
    print(found)
    damage = ncd.ablate(classifier, test, found, modes=["mean"], metric="probability")
    print(damage[["sign", "detectors", "damage_on", "damage_off", "chance_on", "p_adjusted"]])
    return damage


def whether_features_do_better(
    bert: Any, train: Any, test: Any, layer: str, options: dict[str, Any]
) -> pd.DataFrame:
    """Do an autoencoder's features detect parts of speech better than the neurons do?"""
    fitting, acts = (ncd.record(bert, batches, layer, **options) for batches in (train, test))
    features = acts.project({layer: trained_autoencoder(fitting[layer].values)})
    best = {}
    for name, each in (("neurons", acts), ("features", features)):
        found = ncd.dissect(each, ["label"], min_count=50)
        best[name] = found.summary("concept").set_index("concept")["best_score"].abs()
    print(table := pd.DataFrame(best).dropna())
    return table
