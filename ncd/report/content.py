"""What `show` gives for a sample, in the form that the page's script reads."""

from collections.abc import Callable
from typing import Any

from ncd.core.errors import NcdError
from ncd.report.audio import Audio, clip_of
from ncd.report.images import pixels_of, thumbnail

Show = Callable[[Any, int], Any]

_LONGEST_TEXT, _LONGEST_TOKEN = 400, 40
_TOKENS_AROUND = 16


def content_of(show: Show, item: Any, position: int, size: int = 96) -> dict[str, Any]:
    """Nothing, a `text`, some `tokens`, an `audio` clip, or an `image` of up to `size` pixels."""
    call = f"show({item!r}, {position})"
    try:
        given = show(item, position)
    except Exception as error:
        error.add_note(f"The report called {call}.")
        raise
    if given is None:
        return {}
    if isinstance(given, str):
        return {"text": _cut(given, _LONGEST_TEXT)}
    if isinstance(given, Audio):
        return clip_of(given)
    if isinstance(given, list | tuple) and all(isinstance(token, str) for token in given):
        if position >= len(given):
            raise NcdError(
                f"{call} gave {len(given):,} tokens, so none is at that position. Give one for "
                "each of the model's positions, with its special tokens."
            )
        first = max(position - _TOKENS_AROUND, 0)
        kept = given[first : first + 2 * _TOKENS_AROUND + 1]
        tokens = [_cut(token, _LONGEST_TOKEN) for token in kept]
        return {"tokens": tokens, "first": first, "more": first + len(kept) < len(given)}
    pixels = pixels_of(given)
    if pixels is None:
        shape = f" of shape {tuple(given.shape)}" if hasattr(given, "shape") else ""
        raise NcdError(
            f"{call} gave a {type(given).__name__}{shape}. It must give text, a list of token "
            "strings, an ncd.report.Audio, None, or an image: height × width, with 1, 3 or 4 "
            "channels first or last if any."
        )
    return {"image": thumbnail(pixels, size)}


def _cut(text: str, longest: int) -> str:
    return text[:longest] + "…" * (len(text) > longest)
