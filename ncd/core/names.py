"""How class names are spelled, ordered, matched and shown."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ncd.core.errors import LimitError, NcdError, first_few, listing

MAX_CLASSES = 30_000


def class_name(value: object) -> str:
    """Spell a class name as it is compared: Unicode NFC, without outer spaces."""
    text = value.decode() if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text).strip()


def class_names(values: Iterable[object]) -> tuple[str, ...]:
    """Spell a list of classes, which must be distinct and not empty."""
    if isinstance(values, Mapping):  # such as a Hugging Face model's id2label
        by_number = {str(key): name for key, name in values.items()}
        if by_number.keys() == set(map(str, range(len(values)))):
            values = [by_number[str(number)] for number in range(len(values))]
    if isinstance(values, str | set | frozenset | Mapping) or not isinstance(values, Iterable):
        raise NcdError(
            "`classes` must be a list of names in the order of the integer labels, or a mapping "
            f"from 0, 1, 2, ... to names, not {values!r:.60}."
        )
    names = tuple(map(class_name, values.tolist() if hasattr(values, "tolist") else values))
    check_class_count(len(names))
    if "" in names:
        raise NcdError(f"Class {names.index('')} has an empty name. Give every class a name.")
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise NcdError(f"These classes are named twice: {listing(repeated)}. Rename one of each.")
    return names


def check_class_count(count: int) -> None:
    """Refuse more classes than the stated limit."""
    if count > MAX_CLASSES:
        raise LimitError(
            f"There are {count:,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check that the labels are classes, or merge rare ones."
        )


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Sort key that puts '2' before '10'."""
    pieces = re.split(r"([0-9]{1,18})", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def folded_name(value: object) -> str:
    """A group's name without what typing and spreadsheets change: case, leading zeros and ".0"."""
    text = re.sub(r"^([0-9]+)\.0+$", r"\1", class_name(value).casefold())
    return re.sub(r"(?<![0-9.])0+(?=[0-9])", "", text)


def unmatched(
    ours: Sequence[str], theirs: Sequence[str], sides: tuple[str, str]
) -> tuple[list[str], list[str]]:
    """List the classes that only one side has. A pair that differs only in case is an error."""
    our_set, their_set = set(ours), set(theirs)
    only_ours = [name for name in ours if name not in their_set]
    only_theirs = [name for name in theirs if name not in our_set]
    folded = {name.casefold(): name for name in only_theirs}
    pairs = [
        f"{name!r} in {sides[0]} and {folded[name.casefold()]!r} in {sides[1]}"
        for name in only_ours
        if name.casefold() in folded
    ]
    if pairs:
        raise NcdError(
            f"Classes differ only in letter case: {first_few(pairs, '; ')}. "
            "Class names are case-sensitive: spell them alike."
        )
    return only_ours, only_theirs


def printable(text: object) -> str:
    """Escape control characters, so that a name cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def grid_name(grid: tuple[int, ...] | None) -> str:
    """What a grid's folder and files are called: `14x20`, or `items` without positions."""
    return "x".join(map(str, grid or ())) or "items"
