"""Follows units and places through a forward pass, and notes how coarsely it computes."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ncd.capture.inputs import is_dense, tensors_in
from ncd.capture.outputs import Path
from ncd.capture.trace.marks import Marks
from ncd.capture.trace.operations import Operand, Operation, marks_of

logger = logging.getLogger("ncd")


class Tracer(TorchFunctionMode):
    """Within `with`, marks every tensor that torch's functions produce.

    Attributes:
        dtypes: The types of all those tensors.
        patches: For each grid of patches that a convolution cuts, the share of each axis that they
            cover. What is left over at the end fills no whole patch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self.patches: dict[tuple[int, ...], tuple[Fraction, ...]] = {}
        self._marks = WeakIdKeyDictionary()
        self._fillers = WeakIdKeyDictionary()
        self._inputs: list[tuple[Path, torch.Size]] = []
        self._starts = [1]
        self._paused = False

    def follow(self, inputs: Any) -> None:
        """Number the elements of the model's inputs, one input after another."""
        for path, tensor in tensors_in(inputs).items():
            if _is_plain(tensor):
                start, stop = self._starts[-1], self._starts[-1] + tensor.numel()
                dtype = torch.int32 if stop < 2**31 else torch.int64
                places = torch.arange(start, stop, dtype=dtype, device=tensor.device)
                self._marks[tensor] = Marks(None, places.view(tensor.shape))
                self._inputs.append((path, tensor.shape))
                self._starts.append(stop)

    def marks(self, tensor: Any) -> Marks:
        """What is known of a tensor."""
        return self._marks.get(tensor, Marks()) if torch.is_tensor(tensor) else Marks()

    def sources(self, places: np.ndarray) -> Iterator[tuple[Path, np.ndarray, tuple[Any, ...]]]:
        """For each input that some places lie in: which of them do, and their index on its axes."""
        for (path, shape), start in zip(self._inputs, self._starts, strict=False):
            if (within := (places >= start) & (places < start + shape.numel())).any():
                yield path, within, np.unravel_index(places[within] - start, shape)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave our own operations unmarked."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        operands = [
            Operand(each.shape, self._marks.get(each), each in self._fillers)
            for each in _tensors([args, kwargs])
        ]
        result = func(*args, **kwargs)
        results = list(_tensors(result))
        self.dtypes.update(each.dtype for each in results)
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name  # type: ignore[attr-defined]
        if name.removeprefix("new_") in ("zeros", "ones", "full"):
            self._fillers[result] = True
        has_weights = name.startswith(("linear", "conv", "embedding"))
        descends = any(each.marks for each in operands) and not name.startswith("new_")
        if results and (descends or has_weights):
            try:
                found = marks_of(call := Operation(name, func, args, kwargs, operands), results)
                if name in ("conv2d", "conv3d"):
                    self._note_patches(call, tuple(result.shape[2:]))
            except (RuntimeError, ValueError, TypeError, IndexError) as error:
                # The model's own call has succeeded, in a form that the rules do not know.
                logger.debug("The marks are lost at %s: %r", name, error)
                found = [Marks()] * len(results)
            for tensor, marks in zip(results, found, strict=True):
                self._marks[tensor] = _fitted(marks, tensor)
        return result

    def _note_patches(self, call: Operation, grid: tuple[int, ...]) -> None:
        sizes, kernel = (each.shape[2:] for each in call.operands[:2])
        stride, padding = call.argument(3, "stride") or 1, call.argument(4, "padding") or 0
        is_padded = padding != "valid" and np.any(padding)
        if np.equal(kernel, stride).all() and max(kernel) > 1 and not is_padded:
            covered = zip(np.multiply(grid, kernel).tolist(), sizes, strict=True)
            self.patches.setdefault(grid, tuple(Fraction(*pair) for pair in covered))


def _fitted(marks: Marks, tensor: torch.Tensor) -> Marks:
    def fitted(own: torch.Tensor | None) -> torch.Tensor | None:
        if own is None or own.ndim != tensor.ndim or not tensor.numel():
            return None
        fits = all(n in (1, size) for n, size in zip(own.shape, tensor.shape, strict=True))
        return own.to(tensor.device) if fits else None

    return Marks(fitted(marks.units), fitted(marks.places), marks.crossed)


def _is_plain(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and is_dense(tensor)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if _is_plain(value):
            yield value
    elif isinstance(value, list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)
