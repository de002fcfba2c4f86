"""Names that fit beside an axis, and stay apart."""

from collections import Counter
from collections.abc import Iterable

from ncd.core.names import printable
from ncd.printing.words import own_parts, steps_of

_LONGEST, _LONGEST_LAYER = 36, 24


def short(name: object, longest: int = _LONGEST) -> str:
    """A name on one line. A long one loses its middle."""
    text, half = printable(name), longest // 2
    return text if len(text) <= longest else f"{text[: half - 1]}…{text[-half:]}"


def fitted(names: Iterable[object], longest: int = _LONGEST) -> list[str]:
    """Short names that differ where the whole ones do. Long ones lose their commonest words."""
    labels = [printable(name) for name in names]
    long = {place: steps_of(text) for place, text in enumerate(labels) if len(text) > longest}
    words = Counter(word for path in long.values() for word in dict.fromkeys(path[::2]))
    distinct, dropped = len(set(labels)), set[str]()
    for word, times in words.most_common():
        if times == 1 or max(map(len, labels)) <= longest:
            break
        trial = [
            _without(long[place], {*dropped, word}) if place in long else text
            for place, text in enumerate(labels)
        ]
        # A number that only some names have counts the layers, so it stays.
        is_number = word[-1:].isdigit() and times < len(long)
        if word[:1].isalnum() and not is_number and len(set(trial)) == distinct:
            labels, dropped = trial, {*dropped, word}
    labels = [short(text, longest) for text in labels]
    if len(set(labels)) < distinct:
        return [f"#{place} {text}" for place, text in enumerate(labels)]
    return labels


def _without(path: list[str], words: set[str]) -> str:
    """The steps joined again, with one ellipsis for each run of `words` and the marks around it."""
    text = ""
    for mark, word in zip(["", *path[1::2]], path[::2], strict=True):
        after_gap = text.endswith("…")
        text += "…" * (not after_gap) if word in words else mark * (not after_gap) + word
    return text


def layer_names(layers: Iterable[str]) -> tuple[dict[str, str], str]:
    """Each layer's short name, and a label for an axis of layers that says what was left out."""
    own, pattern = own_parts(layers)
    labels = fitted(own.values(), _LONGEST_LAYER if len(own) > 1 else _LONGEST)
    label = f"layer ({short(pattern, 2 * _LONGEST)})" if pattern else "layer"
    return dict(zip(own, labels, strict=True)), label
