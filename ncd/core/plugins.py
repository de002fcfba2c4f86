"""Finds plugins by name, among the entry points and what a script has registered."""

import functools
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ncd.core.errors import NcdError, listing, unknown

SEAMS = ("views", "reducers", "scores", "nulls", "concepts")

_registered: dict[str, dict[str, Any]] = {seam: {} for seam in SEAMS}


def register(seam: str, name: str, plugin: Any) -> None:
    """Make `plugin` usable as `name` in this process. An installed name cannot be taken.

    Example:
        >>> ncd.plugins.register("scores", "wide_iou", ncd.Iou(top=0.05))
        >>> ncd.plugins.available("scores")["wide_iou"]
        'this process'
    """
    if _entry_points(seam, name):
        raise NcdError(f"{name!r} is already installed in ncd.{seam}. Choose another name.")
    _registered[seam][name] = plugin


def available(seam: str) -> dict[str, str]:
    """Map each name of a seam to where it comes from, without importing any plugin.

    Example:
        >>> "pearson" in ncd.plugins.available("scores")
        True
    """
    _installed.cache_clear()
    origins = {point.name: point.value for point in _installed(seam)}
    return dict(sorted((origins | dict.fromkeys(_registered[seam], "this process")).items()))


def resolve(seam: str, plugin: Any) -> Any:
    """Return the object behind a name, or the object itself. A class is instantiated.

    Example:
        >>> ncd.plugins.resolve("scores", "iou").top
        0.005
    """
    found = _load(seam, plugin) if isinstance(plugin, str) else plugin
    return found() if isinstance(found, type) else found


def declared(plugin: Any, name: str) -> Any:
    """A shortcut that a plugin declares, or None.

    A subclass with a `__call__` of its own does not inherit one, which would skip that code.
    """
    for kind in type(plugin).__mro__:
        if name in vars(kind):
            return getattr(plugin, name)
        if "__call__" in vars(kind):
            break
    return None


def installed_name(seam: str, origin: str) -> str | None:
    """The name under which `module:attribute` is installed, if it is."""
    return next((point.name for point in _installed(seam) if point.value == origin), None)


def registered(seam: str) -> dict[str, Any]:
    """What `register` has added in this process."""
    return dict(_registered[seam])


@functools.cache
def _installed(seam: str) -> tuple[EntryPoint, ...]:
    if seam not in SEAMS:
        raise unknown("plugin seam", seam, SEAMS)
    return tuple(entry_points(group=f"ncd.{seam}"))


def _entry_points(seam: str, name: str) -> list[EntryPoint]:
    return list({point.value: point for point in _installed(seam) if point.name == name}.values())


def _load(seam: str, name: str) -> Any:
    if name in _registered.get(seam, {}):
        return _registered[seam][name]
    if not _entry_points(seam, name) and name not in (names := available(seam)):
        raise NcdError(
            f"There is no {name!r} in ncd.{seam}. Installed: {listing(names, 30)}. Install the "
            f"package that has it, or call ncd.plugins.register({seam!r}, {name!r}, plugin)."
        )
    first, *others = _entry_points(seam, name)
    if others:
        origins = listing(point.value for point in (first, *others))
        raise NcdError(f"Several packages add {name!r} to ncd.{seam}: {origins}. Uninstall one.")
    try:
        return first.load()
    except (ImportError, AttributeError) as error:
        raise NcdError(f"The plugin {name!r} ({first.value}) does not load: {error}") from error
