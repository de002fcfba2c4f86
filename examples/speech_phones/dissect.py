"""`dissect`: the 2022 paper's detectors of phonetic traits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pandas as pd

import ncd

from . import figures, traits
from .activations import record_phones
from .corpus import Recording, by_speaker, in_portions
from .features import utterances
from .outputs import new_folder, safe_name
from .run import Run
from .split import masked

# Enough of the held-out speech to tell what ANPS a healthy stranger gets.
HEALTHY_SPEAKERS = 40
HEALTHY_SECONDS = 60


def dissect_segments(
    run: Run, recordings: Sequence[Recording], segments: Mapping[str, list[int]], threshold: float
) -> ncd.Dissection:
    """Dissect the network on some segments, with features normalised over whole speakers."""
    speakers = (
        [masked(each, segments.get(each.name, []), keep=True) for each in own]
        for own in by_speaker(recordings).values()
    )
    acts = record_phones(run, (each for own in speakers for each in utterances(own)))
    return ncd.dissect(acts, run.language.concepts(), threshold=threshold, histograms=True)


def dissect(run: Run, threshold: float = 0.25, overwrite: bool = False) -> ncd.Dissection:
    """Find the detectors on the segments that training left out, and draw Fig. 2."""
    run.need("network.pt", "train")
    with new_folder(run.folder / "dissect", overwrite) as out:
        found = dissect_segments(run, run.recordings("train"), run.plan["reference"], threshold)
        found.save(out / "dissection.ncd")
        ncd.tables.write_csv(found.summary(), out / "summary.csv")
        ncd.tables.write_csv(found.summary(by="concept"), out / "traits.csv")
        ncd.tables.write_csv(found.detectors, out / "detectors.csv")
        frames = found.profile["counts"].to_series().rename_axis("phone").to_frame("frames")
        ncd.tables.write_csv(frames, out / "reference.csv")
        ncd.tables.write_csv(_healthy_range(run, found), out / "healthy.csv")
        found.report(out / "report.html", title="Detectors of phonetic traits")
        for family in found.summary()["family"].unique():
            figures.save(figures.trait_maps(found, family), out / f"fig2_{safe_name(family)}.png")
    run.forget_dissection()
    return found


def _healthy_range(run: Run, found: ncd.Dissection) -> pd.DataFrame:
    comparisons = []
    for name, own in by_speaker(run.recordings("validation", "test")).items():
        some = next(in_portions(own, HEALTHY_SECONDS))
        if traits.aligned_seconds(some) >= traits.LEAST_ALIGNED_SECONDS:
            comparisons += traits.compare_speaker(run, name, utterances(some), [found])
        if len(comparisons) == HEALTHY_SPEAKERS:
            break
    if not comparisons:
        return traits.healthy_range(pd.DataFrame())
    return traits.healthy_range(traits.anps_table(traits.joined(comparisons), "anps_uncapped"))
