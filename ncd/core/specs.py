"""`Spec`: what a result remembers of a plugin, so that no other can stand in for it."""

import ast
import dataclasses
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from ncd.core import plugins
from ncd.core.errors import NcdError


@dataclasses.dataclass(frozen=True)
class Spec:
    """A plugin as plain data.

    Attributes:
        name: The name that it is installed or registered under, or else its own.
        parameters: Its numbers and words that differ from the defaults.
        fingerprint: A checksum of its code and of what else it holds. It is None for an installed
            plugin that the name and parameters describe in full.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> found = ncd.dissect(simulation.acts, simulation.concepts)
        >>> found.plugins["method"].name
        'median_contrast'
    """

    name: str
    parameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fingerprint: str | None = None

    @classmethod
    def of(cls, seam: str, plugin: Any) -> Self:
        """Describe a plugin, given by name or as an object.

        Example:
            >>> print(ncd.plugins.Spec.of("scores", ncd.Iou(top=0.05)))
            iou(top=0.05)
        """
        found = plugins.resolve(seam, plugin)
        code, held = _code_of(found), _held(found)
        plain = {key: value for key, value in held.items() if _is_plain(value)}
        arrays = [np.asarray(value) for value in held.values() if _is_data(value)]
        name = plugins.installed_name(seam, f"{code.__module__}:{code.__qualname__}")
        if isinstance(plugin, str) and plugin not in plugins.registered(seam):
            return cls(plugin)
        if name and not arrays:
            return cls(name, plain)
        digest = hashlib.sha256(f"{_source(code)}{sorted(plain.items())}".encode())
        for array in arrays:
            digest.update(array.tobytes() if not array.dtype.hasobject else repr(array).encode())
        return cls(describe(plugin), plain, digest.hexdigest()[:16])

    def load(self, seam: str) -> Any:
        """The plugin itself, and never another that shares its name.

        Example:
            >>> ncd.plugins.Spec("iou", {"top": 0.05}).load("scores").top
            0.05
        """
        if self.fingerprint is None:
            found = plugins.resolve(seam, self.name)
            return type(found)(**self.parameters) if self.parameters else found
        for candidate in plugins.registered(seam).values():
            for found in self._instances(candidate):
                if Spec.of(seam, found).fingerprint == self.fingerprint:
                    return found
        taken = self.name in plugins.available(seam)
        other = f" The {self.name!r} in ncd.{seam} is another one." * taken
        name = f"my_{self.name}" if taken else self.name
        raise NcdError(
            f"This result was made with {self}, a plugin of your own, and results hold no code."
            f"{other} Call ncd.plugins.register({seam!r}, {name!r}, plugin) with the same code "
            "and parameters."
        )

    def agrees_with(self, other: "Spec") -> bool:
        """Whether both describe one plugin. Without two fingerprints, the names must do.

        Example:
            >>> ncd.plugins.Spec("iou").agrees_with(ncd.plugins.Spec("iou", {"top": 0.05}))
            False
        """
        if self.fingerprint and other.fingerprint:
            return self.fingerprint == other.fingerprint
        return str(self) == str(other)

    def _instances(self, candidate: Any) -> list[Any]:
        if not isinstance(candidate, type):
            return [candidate]
        made = []
        for arguments in (self.parameters, {}):
            try:
                inspect.signature(candidate).bind(**arguments)
            except TypeError:
                continue
            made.append(candidate(**arguments))
        return made

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.parameters.items())
        return f"{self.name}({arguments})" if arguments else self.name


def describe(plugin: Any) -> str:
    """Name a plugin for a message.

    Example:
        >>> ncd.plugins.describe(ncd.Iou(top=0.05))
        'Iou'
    """
    return plugin if isinstance(plugin, str) else _code_of(plugin).__qualname__


def _code_of(plugin: Any) -> Any:
    """The function or the class that a plugin's behaviour is written in."""
    if isinstance(plugin, functools.partial):
        return _code_of(plugin.func)
    return plugin if inspect.isroutine(plugin) or inspect.isclass(plugin) else type(plugin)


def _held(plugin: Any) -> dict[str, Any]:
    """The values that a plugin was made with."""
    if isinstance(plugin, functools.partial):
        return _held(plugin.func) | {str(i): v for i, v in enumerate(plugin.args)} | plugin.keywords
    if inspect.ismethod(plugin):
        return _held(plugin.__self__)
    if inspect.isfunction(plugin):
        defaults = inspect.signature(plugin).parameters.values()
        given = {each.name: each.default for each in defaults if each.default is not each.empty}
        return given | dict(inspect.getclosurevars(plugin).nonlocals)
    if dataclasses.is_dataclass(plugin):
        values = {field: getattr(plugin, field.name) for field in dataclasses.fields(plugin)}
        return {f.name: v for f, v in values.items() if not (_is_plain(v) and v == f.default)}
    return dict(getattr(plugin, "__dict__", {}))


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (str, int, float, bool)


def _is_data(value: Any) -> bool:
    """Whether a value is a fixed collection of numbers. A list may be a log that grows."""
    flat = isinstance(value, tuple) and all(map(_is_plain, value))
    return flat or isinstance(value, np.ndarray | np.generic)


def _source(code: Any) -> str:
    """A plugin's code without its comments and layout, or its bytecode if it has no file."""
    function = code.__call__ if inspect.isclass(code) else code
    if getattr(function, "__name__", "") != "<lambda>":  # a lambda's line holds other code too
        try:
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
        except (OSError, TypeError, SyntaxError):
            pass
    if compiled := getattr(function, "__code__", None):
        constants = [each for each in compiled.co_consts if not inspect.iscode(each)]
        return repr((compiled.co_code, compiled.co_names, constants))
    return str(code.__qualname__)
