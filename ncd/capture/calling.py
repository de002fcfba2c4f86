"""The ways in which a batch's inputs may be handed to a model."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ncd.capture.inputs import fields, tensors_in
from ncd.capture.outputs import Path
from ncd.core.errors import NcdError

Forward = Callable[[Any, Any], Any]


class Calling(NamedTuple):
    """One way to call a model."""

    form: Forward
    left_on_cpu: Collection[Path] = ()


def callings(model: nn.Module, forward: Forward | None, inputs: Any, moves: bool) -> list[Calling]:
    """The ways to try, likeliest first. `moves` is whether the model is off the CPU."""
    forms = [forward] if forward else _forms(model, inputs)
    # Packing a sequence needs its lengths on the CPU, and making a mask needs them on the device.
    vectors = [
        path
        for path, tensor in tensors_in(inputs).items()
        if moves and tensor.ndim == 1 and tensor.is_cpu and not tensor.is_floating_point()
    ]
    choices = dict.fromkeys([(), *((path,) for path in vectors), tuple(vectors)])
    return [Calling(form, left) for form in forms for left in choices]


def keywords_of(module: nn.Module) -> list[str]:
    """The names of a module's parameters, in order."""
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [name for name, each in _signature(module).parameters.items() if each.kind in named]


def as_one(model: nn.Module, inputs: Any) -> Any:
    """Pass the inputs as a single argument."""
    return model(inputs)


def _by_position(model: nn.Module, inputs: Any) -> Any:
    return model(*inputs)


def _by_keyword(takes: Callable[[str], bool], model: nn.Module, inputs: Any) -> Any:
    return model(**{key: each for key, each in fields(inputs).items() if takes(key)})


def _only(key: str, model: nn.Module, inputs: Any) -> Any:
    return model(inputs[key])


def _forms(model: nn.Module, inputs: Any) -> list[Forward]:
    signature, held = _signature(model), fields(inputs)
    if isinstance(inputs, tuple | list):
        spread: list[Forward] = [_by_position] if _binds(signature, *inputs) else []
        plain = type(inputs) in (tuple, list)
        first = plain and all(each is None or torch.is_tensor(each) for each in inputs)
        return [*spread, as_one] if first else [as_one, *spread]
    own = set(keywords_of(model))
    if not held.keys() & own and not isinstance(inputs, Mapping):
        return [as_one]
    choices = [own.__contains__]
    if any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values()):
        # A wrapper hands everything on, so its modules say which keys are for the model.
        inner = {name for module in model.modules() for name in keywords_of(module)}
        text = {key for key, each in held.items() if _is_text(each)} - inner
        fewer = [inner.__contains__] if held.keys() - inner - text and held.keys() & inner else []
        choices = [lambda key: key not in text, *fewer]
    given = {key: each for key, each in held.items() if choices[0](key)}
    if given and _binds(signature, **given):
        for key in held.keys() - given.keys():
            if meant := difflib.get_close_matches(key, own - held.keys(), 1, 0.9):
                raise NcdError(f"The model has no input {key!r}. Did you mean {meant[0]!r}?")
        by_keyword: list[Forward] = [partial(_by_keyword, takes) for takes in choices]
        return by_keyword if isinstance(inputs, Mapping) else [*by_keyword, as_one]
    arrays = [key for key, each in held.items() if torch.is_tensor(each) and each.ndim > 1]
    only = isinstance(inputs, Mapping) and len(arrays) == 1
    return [partial(_only, arrays[0]), as_one] if only else [as_one]


def _is_text(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(each, str) for each in value)


def _binds(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _signature(module: nn.Module) -> inspect.Signature:
    """The signature of a module's `forward`. A compiled one that has none takes anything."""
    if inspect.ismethod(module.forward):
        return _method_signature(module.forward.__func__)
    return inspect.signature(module.forward if inspect.isfunction(module.forward) else _anything)


@cache
def _method_signature(function: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    takes_self = bool(parameters) and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL
    return signature.replace(parameters=parameters[takes_self:])


def _anything(*args: Any, **kwargs: Any) -> None: ...
