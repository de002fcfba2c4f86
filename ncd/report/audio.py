"""`Audio`: a clip that the page can play."""

import base64
import io
import wave
from typing import Any

import numpy as np

from ncd.core.checks import non_negative, whole_number
from ncd.core.errors import NcdError
from ncd.store.columns import as_array

_MARGIN, _LONGEST = 0.5, 3.0
# Browsers refuse very low rates, and higher ones than this fill the page.
_RATES = (8000, 16_000)
_BARS = 120


class Audio:
    """A clip for the report to play, as `show` may return it. The sound goes into the file.

    Args:
        samples: An array or tensor with the waveform. Channels, first or last, are averaged.
            `int16` values, and floats within [-1, 1], keep their loudness; others are scaled to
            their peak.
        rate: Samples per second.
        span: The start and end of the part to mark, in seconds. The page keeps it and half a
            second on each side, or without it the clip's start, up to three seconds in all.

    Example:
        >>> import numpy as np
        >>> ncd.report.Audio(np.zeros(16_000), 16_000, span=(0.40, 0.42)).seconds
        1.0
    """

    def __init__(self, samples: Any, rate: int, span: tuple[float, float] | None = None) -> None:
        self.rate, values = whole_number("rate", rate, 100, 1_000_000), as_array(samples)
        values = np.array(values.tolist()) if values.dtype == object else values  # from a list
        values = values.T if values.ndim == 2 and values.shape[0] < values.shape[1] else values
        is_sound = values.ndim == 1 or (values.ndim == 2 and values.shape[1] <= 8)
        if not is_sound or not values.size or values.dtype.kind not in "if":
            raise NcdError(
                "Audio takes a waveform of floats or signed integers, with up to 8 channels first "
                f"or last if any, not {values.dtype} of shape {values.shape}."
            )
        self.samples, self.seconds, self.span = values, len(values) / self.rate, None
        if span is not None:
            ends = [non_negative("span", end) for end in np.ravel(span)]
            if len(ends) != 2 or ends[0] > min(ends[1], self.seconds):
                raise NcdError(
                    f"`span` is a start and an end in seconds, within the clip's "
                    f"{self.seconds:g}, not {span!r}."
                )
            self.span = ends[0], min(ends[1], self.seconds)


def clip_of(audio: Audio) -> dict[str, Any]:
    """A WAV file of the part that is kept, its `seconds`, its `peaks` and the `marked` span."""
    from scipy.signal import resample_poly

    start, end = 0.0, _LONGEST
    if audio.span:
        start = max(audio.span[0] - _MARGIN, 0)
        end = min(audio.span[1] + _MARGIN, start + _LONGEST)
    first = int(start * audio.rate)
    values = np.nan_to_num(audio.samples[first : round(end * audio.rate)].astype(np.float32))
    values = values.reshape(len(values), -1).mean(axis=1)
    values /= 32_768 if audio.samples.dtype == np.int16 else max(np.abs(values).max(), 1)
    seconds, rate = len(values) / audio.rate, int(np.clip(audio.rate, *_RATES))
    values, file = resample_poly(values, rate, audio.rate), io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(np.rint(32_768 * values).clip(-32_768, 32_767).astype(np.int16).tobytes())
    peaks = np.maximum.reduceat(np.abs(values), np.arange(_BARS) * len(values) // _BARS)
    return {
        "audio": "data:audio/wav;base64," + base64.b64encode(file.getvalue()).decode(),
        "seconds": [start, start + seconds],
        "marked": audio.span,
        "peaks": np.rint(99 * peaks / (peaks.max() or 1)).astype(int).tolist(),
    }
