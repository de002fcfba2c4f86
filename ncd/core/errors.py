"""The errors and warnings that a user can mend."""

import difflib
from collections.abc import Iterable, Sequence


class NcdError(Exception):
    """Base of every error that the user can mend. Its message names the thing and the mend.

    Example:
        >>> try:
        ...     ncd.testing.simulate(layers=0)
        ... except ncd.NcdError as error:
        ...     print(error)
        `layers` must be a whole number of 1 or more, not 0.
    """


class StoreError(NcdError):
    """A stored recording or dissection cannot be read or written.

    Example:
        >>> try:
        ...     ncd.load("absent.ncd")
        ... except ncd.StoreError:
        ...     print("Dissect first.")
        Dissect first.
    """


class LimitError(NcdError):
    """The work is past a stated limit, the memory budget or the free disk space.

    Example:
        >>> try:
        ...     ncd.explain(ncd.testing.simulate().acts, ["group"], length=11)
        ... except ncd.LimitError as error:
        ...     print(error)
        `length` is 11, and the limit is 10. Lower it.
    """


class NcdWarning(UserWarning):
    """The result is as defined, but may not be what was meant.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=ncd.NcdWarning):
        ...     table = ncd.Concepts.from_sets({"pet": ["cat"], "wild": ["fox"]})
    """


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quote the first few names for a message, and count the rest."""
    return first_few([repr(str(name)) for name in names], most=most) or "none"


def listing_within(names: Sequence[object], width: int, most: int = 8) -> str:
    """The longest `listing` that fits the width, of at least one name."""
    texts = (listing(names, shown) for shown in range(most, 1, -1))
    return next((text for text in texts if len(text) <= width), listing(names, 1))


def first_few(phrases: Sequence[str], separator: str = ", ", most: int = 8) -> str:
    """Join the first few phrases for a message, and count the rest."""
    shown = separator.join(phrases[:most])
    return shown if len(phrases) <= most else f"{shown} and {len(phrases) - most:,} more"


def unknown(kind: str, name: object, known: Iterable[object]) -> NcdError:
    """Build the error for a name that does not exist, with its nearest matches."""
    names = [str(each) for each in known]
    wanted = str(name).casefold()
    near = [each for each in names if each.casefold() == wanted]
    near += [each for each in difflib.get_close_matches(str(name), names, 4) if each not in near]
    hint = f"Did you mean {listing(near)}?" if near else f"Choose from: {listing(names, 12)}."
    return NcdError(f"There is no {kind} {name!r}. {hint}")
