"""The range in which one more healthy value falls, given those of some stand-ins."""

import numpy as np

from ncd.stats.significance import BAND

# With fewer stand-ins, more than 1 healthy group in 40 falls below them all.
FEWEST = 39


def healthy_range(values: np.ndarray) -> np.ndarray:
    """The median, low and high of `stand-in × ...` values in [0, 1]; NaN where too few are known.

    Order statistics hold for any shape of distribution, but hang on the luck of one or two
    stand-ins. Student's prediction interval is steadier, so the wider of the two is taken.
    """
    from scipy.special import stdtrit

    known = np.isfinite(values).sum(axis=0)
    enough = known >= FEWEST
    values, known = np.where(enough, values, 0), np.where(enough, known, len(values))
    ordered, outside = np.sort(values, axis=0), np.maximum((known + 1) // (FEWEST + 1), 1)
    low, high = np.take_along_axis(ordered, np.stack([outside - 1, known - outside]), axis=0)
    mean, spread = np.nanmean(values, axis=0), np.nanstd(values, axis=0, ddof=1)
    reach = stdtrit(known - 1, BAND[1]) * spread * np.sqrt(1 + 1 / known)
    band = [np.nanmedian(values, axis=0), np.fmin(low, mean - reach), np.fmax(high, mean + reach)]
    return np.where(enough, np.clip(band, 0, 1), np.nan)
