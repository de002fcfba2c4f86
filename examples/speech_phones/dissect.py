"""`dissect`: the 2022 paper's detectors of phonetic traits."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

import ncd

from . import figures
from .activations import record_frames
from .corpus import Recording
from .healthy import FEWEST_SPEAKERS, HealthyRange
from .held_out import measure_healthy
from .outputs import new_folder, safe_name
from .run import Run
from .split import masked

log = logging.getLogger(__name__)


def dissect_segments(
    run: Run, recordings: Sequence[Recording], segments: Mapping[str, list[int]], threshold: float
) -> ncd.Dissection:
    """Dissect the network on some segments, each heard within its whole recording."""
    parts = [masked(each, segments.get(each.name, []), keep=True) for each in recordings]
    acts = record_frames(run, run.front_end.utterances(parts)).relabel(run.language.merges)
    return ncd.dissect(acts, run.language.concepts(), threshold=threshold, histograms=True)


def dissect(run: Run, threshold: float = 0.25, overwrite: bool = False) -> ncd.Dissection:
    """Find the detectors on the segments that training left out, and what healthy speakers get."""
    run.need("network.pt", "train")
    with new_folder(run.folder / "dissect", overwrite) as out:
        found = dissect_segments(run, run.recordings("train"), run.plan["reference"], threshold)
        found.save(out / "dissection.ncd")
        ncd.tables.write_csv(found.summary(), out / "summary.csv")
        ncd.tables.write_csv(found.summary(by="concept"), out / "traits.csv")
        ncd.tables.write_csv(found.detectors, out / "detectors.csv")
        frames = found.profile["counts"].to_series().rename_axis("phone").to_frame("frames")
        ncd.tables.write_csv(frames, out / "reference.csv")
        found.report(out / "report.html", title="Detectors of phonetic traits")
        for family in found.summary()["family"].unique():
            figures.save(figures.trait_maps(found, family), out / f"fig2_{safe_name(family)}.png")
        log.info("Measuring the held-out speakers, as recorded and under poor conditions")
        healthy = HealthyRange(measure_healthy(run, found))
        ncd.tables.write_csv(healthy.portions, out / "healthy_portions.csv")
        if healthy.speakers > FEWEST_SPEAKERS:
            ncd.tables.write_csv(healthy.false_alarms(), out / "false_alarms.csv")
        elif healthy.speakers < FEWEST_SPEAKERS:
            log.warning(
                "There is no healthy range: it needs %d held-out speakers with 5 s of phones, "
                "and ten are better. Hold out more with --validation and --test.",
                FEWEST_SPEAKERS,
            )
    run.forget("dissection")
    return found
