"""What is measured of a speaker's aligned phones: Dice, ANPS, and the network's own accuracy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import xarray as xr

import ncd

from .activations import record_frames
from .corpus import Recording
from .language import SILENCE, UNLABELLED
from .run import Run
from .screening import above_background_db, is_narrowband
from .utterances import Utterance

LEAST_ALIGNED_SECONDS = 5.0


def aligned_seconds(recordings: Iterable[Recording]) -> float:
    """How long the recordings' aligned phones last."""
    segments = [each.segments for each in recordings if each.segments is not None]
    return sum(float((each.ends - each.starts)[each.classes > SILENCE].sum()) for each in segments)


def unplaced_seconds(recordings: Iterable[Recording]) -> float:
    """How much of the recordings has no alignment, or is marked as neither phone nor pause."""
    return sum(
        each.seconds
        if (own := each.segments) is None
        else float((own.ends - own.starts)[own.classes == UNLABELLED].sum())
        for each in recordings
    )


def compare_phones(
    run: Run, name: str, acts: ncd.Activations, reference: ncd.Dissection
) -> xr.Dataset:
    """`ncd.compare` of some phones, their `seconds`, and how well the network knows them."""
    posteriors, right = run.network.log_posteriors(acts), acts.codes + 1
    own = {
        "seconds": len(acts) * run.front_end.frame_seconds,
        "accuracy": (posteriors.argmax(axis=1) == right).mean(),
        "log_posterior": posteriors[np.arange(len(acts)), right].mean(),
    }
    result = ncd.compare(reference, acts).assign_coords(group=[name])
    # On the phones that both have, the reference may gain detectors that `dissect` never listed.
    listed = reference.summary().set_index(["layer", "family"])["detectors"].to_xarray() > 0
    for measure in ("dice", "concept_dice"):
        result[measure] = result[measure].where(
            listed.sel(layer=result["layer"], family=result["family"])
        )
    return result.assign({key: ("group", [float(value)]) for key, value in own.items()})


def compare_speaker(
    run: Run, name: str, utterances: Sequence[Utterance], references: Sequence[ncd.Dissection]
) -> list[xr.Dataset]:
    """`compare_phones` with each reference, and what the recordings themselves are like."""
    facts = {
        "unplaced_seconds": unplaced_seconds(each.recording for each in utterances),
        "above_background_db": above_background_db(utterances),
        "narrowband": is_narrowband(utterances),
        "held_out_as": run.held_out_as(each.recording for each in utterances),
    }
    acts, own = record_frames(run, utterances), {k: ("group", [v]) for k, v in facts.items()}
    return [compare_phones(run, name, acts, each).assign(own) for each in references]


def joined(comparisons: Sequence[xr.Dataset]) -> xr.Dataset:
    """Several speakers' comparisons as one."""
    whole = xr.concat(comparisons, "group", "all", "minimal", compat="override", join="outer")
    return whole.assign_attrs(by="speaker")


def signed(concept: str, sign: int) -> str:
    """A trait's presence or absence in words, as `consonant [+nasal]`."""
    family, _, trait = concept.rpartition(":")
    return f"{family} [{'+' if sign > 0 else '−'}{trait}]".strip()


def dice_name(layer: str, family: str) -> str:
    """What one Dice is called in tables, as `dice FC3 vowel`."""
    return f"dice {layer} {family}"


def dice_table(comparison: xr.Dataset) -> pd.DataFrame:
    """Speaker × Dice."""
    cells = _cells(comparison["dice"], "layer", "family")
    return cells.set_axis([dice_name(*cell) for cell in cells.columns], axis=1)


def headline(comparison: xr.Dataset) -> list[str]:
    """The columns of `dice_table` that the paper leads with: those of the last layer."""
    return dice_table(comparison.isel(layer=[-1])).columns.tolist()


def anps_table(comparison: xr.Dataset, measure: str = "anps") -> pd.DataFrame:
    """Speaker × signed trait. A trait without detectors, or without its phones, is NaN."""
    cells = _cells(comparison[measure], "concept", "sign")
    return cells.set_axis([signed(*trait) for trait in cells.columns], axis=1)


def speaker_table(comparison: xr.Dataset) -> pd.DataFrame:
    """A row per speaker: the measures that have one value, Dice, and global ANPS per family."""
    single = ["seconds", "unplaced_seconds", "accuracy", "log_posterior", "above_background_db"]
    table = comparison[[*single, "narrowband"]].to_pandas()
    anps = comparison["anps_global"].to_pandas().add_prefix("anps ")
    return pd.concat([table, dice_table(comparison), anps], axis=1).rename_axis("speaker")


def _cells(values: xr.DataArray, *dims: str) -> pd.DataFrame:
    stacked = values.stack(cell=dims).transpose("group", "cell")
    speakers = pd.Index(stacked["group"].values, name="speaker")
    return pd.DataFrame(stacked.values, speakers, stacked["cell"].values)
