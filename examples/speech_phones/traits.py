"""Dice and ANPS of a speaker, and the range that healthy speakers get."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy import stats

import ncd

from .activations import record_phones
from .corpus import Recording
from .features import Utterance
from .language import SILENCE
from .run import Run

LEAST_ALIGNED_SECONDS = 5.0
FEWEST_FOR_A_RANGE = 3


def aligned_seconds(recordings: Sequence[Recording]) -> float:
    """How long the recordings' aligned phones last."""
    segments = [each.segments for each in recordings if each.segments is not None]
    return sum(float((each.ends - each.starts)[each.classes > SILENCE].sum()) for each in segments)


def compare_speaker(
    run: Run, name: str, utterances: Sequence[Utterance], references: Sequence[ncd.Dissection]
) -> list[xr.Dataset]:
    """`ncd.compare` of one speaker with each reference, and the network's frame `accuracy`."""
    acts = record_phones(run, utterances)
    labels = np.concatenate([each.labels[each.labels > SILENCE] for each in utterances])
    output = run.network.dense[-1]
    with torch.no_grad():
        logits = output(torch.tensor(acts["FC3"].values, device=next(output.parameters()).device))
    accuracy = ("group", [(logits.argmax(dim=1).cpu().numpy() == labels).mean()])
    return [
        ncd.compare(reference, acts).assign_coords(group=[name]).assign(accuracy=accuracy)
        for reference in references
    ]


def joined(comparisons: Sequence[xr.Dataset]) -> xr.Dataset:
    """Several speakers' comparisons as one."""
    whole = xr.concat(comparisons, "group", "all", "minimal", compat="override", join="outer")
    return whole.assign_attrs(by="speaker")


def signed(concept: str, sign: int) -> str:
    """A trait's presence or absence in words, as `consonant [+nasal]`."""
    family, _, trait = concept.rpartition(":")
    return f"{family} [{'+' if sign > 0 else '−'}{trait}]".strip()


def anps_table(comparison: xr.Dataset, measure: str = "anps") -> pd.DataFrame:
    """Speaker × signed trait, for the traits that have detectors."""
    stacked = comparison[measure].stack(trait=("concept", "sign")).transpose("group", "trait")
    names = [signed(*trait) for trait in stacked["trait"].values]
    speakers = pd.Index(stacked["group"].values, name="speaker")
    return pd.DataFrame(stacked.values, speakers, names).dropna(axis=1, how="all")


def healthy_range(anps: pd.DataFrame) -> pd.DataFrame:
    """Per trait, healthy speakers' mean ANPS, and the bound that 1 new one in 40 falls under."""
    count = anps.count()
    reach = stats.t.ppf(0.975, count - 1) * np.sqrt(1 + 1 / count) * anps.std()
    lowest = (anps.mean() - reach).clip(0, 1).where(count >= FEWEST_FOR_A_RANGE)
    table = pd.DataFrame({"speakers": count, "typical": anps.mean().clip(0, 1), "lowest": lowest})
    return table.rename_axis("trait")
