"""The errors and warnings that a user can mend."""

import difflib
from collections.abc import Iterable


class NcdError(Exception):
    """Base of every error that the user can mend. Its message names the thing and the mend."""


class StoreError(NcdError):
    """A stored recording or dissection cannot be read or written."""


class LimitError(NcdError):
    """The work is past a stated limit, the memory budget or the free disk space."""


class NcdWarning(UserWarning):
    """The result is as defined, but may not be what was meant."""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quote the first few names for a message, and count the rest."""
    every = [str(name) for name in names]
    shown = ", ".join(repr(name) for name in every[:most]) or "none"
    return shown if len(every) <= most else f"{shown} and {len(every) - most} more"


def unknown(kind: str, name: object, known: Iterable[object]) -> NcdError:
    """Build the error for a name that does not exist, with its nearest matches."""
    names = [str(each) for each in known]
    wanted = str(name).casefold()
    near = [each for each in names if each.casefold() == wanted]
    near += [each for each in difflib.get_close_matches(str(name), names, 4) if each not in near]
    hint = f"Did you mean {listing(near)}?" if near else f"Choose from: {listing(names, 12)}."
    return NcdError(f"There is no {kind} {name!r}. {hint}")
