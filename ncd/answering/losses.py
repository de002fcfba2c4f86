"""Which groups have lost which concepts, allowing for the number that are looked at."""

from collections.abc import Collection

import numpy as np
import xarray as xr

from ncd.stats.constants import HEAVY_TAILS, LEAST_LOSS, LIGHT_TAILS
from ncd.stats.significance import BAND, LEVEL


def losses(comparison: xr.Dataset, concepts: Collection[str]) -> xr.Dataset:
    """Judge the ANPS of some concepts, each variable as `(group, concept, sign)`.

    One healthy value in 40 lies `under` its band. So the band's reach below the healthy median is
    stretched, by Student's t and Bonferroni's correction, until any healthy value at all passes it
    in 5% of comparisons. A value past that is `lost`. It is `judged` if it could have been lost,
    and `doubtful` if it would be lost were healthy values about normally distributed.
    """
    from scipy.special import stdtrit

    anps = comparison["anps"].transpose("group", "concept", "sign")
    typical, low = (comparison.get(f"anps_healthy{end}", anps * np.nan) for end in ("", "_low"))
    banded = anps.notnull() & (low > 0) & anps["concept"].isin(list(concepts))
    risk = min(LEVEL / max(int(banded.sum()), 1), BAND[0])

    def limit(freedom: int) -> xr.DataArray:
        stretch = float(stdtrit(freedom, risk) / stdtrit(freedom, BAND[0]))
        return typical - (stretch * (typical - low)).clip(LEAST_LOSS)

    limits = {"under": low, "doubtful": limit(LIGHT_TAILS), "lost": limit(HEAVY_TAILS)}
    marks = {name: banded & (anps < each) for name, each in limits.items()}
    judged = banded & (limits["lost"] > 0)
    return xr.Dataset({"anps": anps, "banded": banded, "judged": judged, **marks})
