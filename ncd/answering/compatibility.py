"""Refuses a result that is not what it should be, or that comes from another dissection."""

from typing import Any

import pandas as pd
import xarray as xr

from ncd.analysis.dissection import Dissection
from ncd.core.errors import NcdError, listing
from ncd.probing.result import Probes, require_probes


def require_result(result: object, maker: str, *names: str) -> None:
    """Refuse anything but a table or Dataset with these columns or variables."""
    if not isinstance(result, pd.DataFrame | xr.Dataset) or any(n not in result for n in names):
        raise NcdError(
            f"Expected the result of {maker}, with {listing(names)}, "
            f"not this {type(result).__name__}."
        )


def require_match(found: Dissection, name: str, result: Any, contents_fit: bool = True) -> None:
    """Refuse by a result's mark and by its contents, since joining tables can lose the mark."""
    if not contents_fit or result.attrs.get("dissection", found.fingerprint) != found.fingerprint:
        raise NcdError(
            f"`{name}` does not match this dissection's detectors. "
            "Compute it from this dissection, and pass it whole."
        )


def has_rows(whole: pd.DataFrame, part: pd.DataFrame, keys: list[str]) -> bool:
    """Whether every row of `part` has the keys of a row of `whole`."""
    ours, theirs = (set(each[keys].itertuples(index=False, name=None)) for each in (whole, part))
    return theirs <= ours


def match_probes(found: Dissection, probes: Probes) -> None:
    """Refuse probes of another model, or of none of the dissection's concepts."""
    require_probes(probes)
    if differences := found.provenance.differences(probes.provenance, probes.layers):
        raise NcdError(
            f"The `probes` are of activations with other {differences[0]} than the dissection's. "
            "Probe the dissected recording."
        )
    if not probes.concepts["concept"].isin(found.concepts.names).any():
        raise NcdError(
            f"The `probes` are for {listing(probes.concepts['concept'])}, which this dissection "
            "lacks. Probe its concepts."
        )


def match_ablation(found: Dissection, ablation: pd.DataFrame) -> None:
    """Refuse an ablation of other detectors."""
    keys = ["concept", "sign"]
    require_result(ablation, "ncd.ablate", *keys, "mode", "damage_on", "p_adjusted", "draws")
    require_match(found, "ablation", ablation, has_rows(found.detectors, ablation, keys))


def match_comparison(found: Dissection, comparison: xr.Dataset) -> None:
    """Refuse a comparison with another reference, or one that has lost a dimension."""
    dims = ("layer", "family", "concept")
    require_result(comparison, "ncd.compare", "dice", "anps", "anps_global", "group", *dims)
    if dropped := [dim for dim in ("group", "sign", *dims) if dim not in comparison.dims]:
        raise NcdError(
            f"`comparison` lacks the dimension {dropped[0]!r}. Select with a list, which keeps "
            f"it: comparison.sel({dropped[0]}=[...])."
        )
    fits = all(set(comparison[dim].values) <= set(found.evidence[dim].values) for dim in dims)
    require_match(found, "comparison", comparison, fits)
