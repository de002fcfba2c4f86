"""Bases: matrices, transformers and autoencoders, which turn a layer's units into features."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ncd.core.errors import NcdError, listing
from ncd.core.names import class_name
from ncd.store.columns import as_array
from ncd.store.fingerprints import nested_checksum

# Where an autoencoder runs, and in which mode, does not make it another one.
_CIRCUMSTANCES = ("training", "device", "metadata")


class Split(NamedTuple):
    """Some rows' features, and a way back from them.

    Attributes:
        features: `rows × features`, dense or sparse.
        change: Given some features and a value for each, what setting them so adds to the rows.
    """

    features: Any
    change: Callable[[np.ndarray, np.ndarray], np.ndarray]


class Basis:
    """What a user `given` as the basis of a layer with so many `units`.

    Attributes:
        names: The features' names, if they have any.
        is_affine: Whether the features of a mean are the mean of the features.
    """

    kind = ""
    names: tuple[str, ...] | None = None

    def __init__(self, given: Any, layer: str, units: int) -> None:
        self.given, self.layer, self.units = given, layer, units

    @property
    def is_affine(self) -> bool:
        """See the class."""
        return False

    def fingerprint(self) -> str:
        """A checksum of what it has learnt, as it is now."""
        return f"{nested_checksum(self.given, _learnt):016x}"

    def split(self, rows: np.ndarray) -> Split:
        """The features of `rows × units`. Call it, and the result's `change`, in `at_rest`."""
        try:
            found = self._split(rows)
        except (ValueError, RuntimeError, TypeError, AttributeError) as error:
            raise NcdError(
                f"The {self.kind} for layer {self.layer!r} fails on its {self.units} units "
                f"({error!s:.200}). Pass one that was fitted to this layer."
            ) from error
        if found.features.ndim != 2 or found.features.shape[0] != len(rows):
            raise NcdError(
                f"The {self.kind} for layer {self.layer!r} must give a row of features for each of "
                f"{len(rows)} samples, and gives the shape {found.features.shape}."
            )
        return found

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """A block in which it learns nothing, and after which it is as it was found."""
        yield

    def _split(self, rows: np.ndarray) -> Split:
        raise NotImplementedError


class Matrix(Basis):
    """A feature is a row's product with a column."""

    kind = "matrix"

    def __init__(self, given: Any, layer: str, units: int) -> None:
        if isinstance(given, pd.DataFrame):
            self.names = tuple(map(class_name, given.columns))
            # A frame that was sorted by its weights still means the units that its index names.
            given = given.sort_index() if set(given.index) == set(range(units)) else given
        try:
            matrix = np.array(given.toarray() if sparse.issparse(given) else as_array(given), float)
        except (TypeError, ValueError) as error:
            raise NcdError(
                f"The basis for layer {layer!r} must be a units × features matrix, a fitted "
                "scikit-learn transformer, or an autoencoder with `encode` and `decode`, not "
                f"{type(given).__name__}."
            ) from error
        if matrix.ndim != 2 or len(matrix) != units or not matrix.size:
            hint = " Transpose it." if matrix.ndim == 2 and matrix.shape[1] == units else ""
            raise NcdError(
                f"Layer {layer!r} has {units} units, so its basis must be {units} × features, and "
                f"it has the shape {matrix.shape}.{hint}"
            )
        if not (finite := np.isfinite(matrix).all(axis=0)).all():
            columns = np.array(self.names or range(len(finite)))[~finite]
            raise NcdError(
                f"The basis for layer {layer!r} is NaN or infinite in the columns "
                f"{listing(columns)}. Leave those out."
            )
        super().__init__(matrix, layer, units)

    @property
    def is_affine(self) -> bool:
        """See `Basis`."""
        return True

    def fingerprint(self) -> str:
        """See `Basis`. It is the same in single and double precision."""
        return f"{nested_checksum(self.given.astype(np.float32), _learnt):016x}"

    def _split(self, rows: np.ndarray) -> Split:
        features = rows @ self.given

        def change(chosen: np.ndarray, values: np.ndarray) -> np.ndarray:
            # The smallest change that does it, which leaves all that is orthogonal to them.
            return (values - features[:, chosen]) @ np.linalg.pinv(self.given[:, chosen], 1e-6)

        return Split(features, change)


class Transformer(Basis):
    """A fitted transformer of scikit-learn."""

    kind = "transformer"

    @cached_property
    def is_affine(self) -> bool:
        """See `Basis`."""
        rows = np.random.default_rng(0).exponential(10, (8, self.units))
        features = dense(self.split(np.vstack([rows, rows.mean(axis=0)])).features)
        return np.allclose(features[:-1].mean(axis=0), features[-1], 0, 1e-5 * abs(features).max())

    @cached_property
    def _dtype(self) -> type:
        """NMF takes only the precision in which it was fitted."""
        seen = set()

        def note(value: Any) -> Any:
            seen.add(str(getattr(value, "dtype", "")))
            return _learnt(value)

        nested_checksum(self.given, note)
        return np.float32 if "float32" in seen else np.float64

    def _split(self, rows: np.ndarray) -> Split:
        features = self.given.transform(rows.astype(self._dtype))
        features = sparse.csr_array(features) if sparse.issparse(features) else np.asarray(features)

        def change(chosen: np.ndarray, values: np.ndarray) -> np.ndarray:
            edited = np.array(whole := dense(features))
            edited[:, chosen] = values
            back = self.given.inverse_transform
            return np.asarray(back(edited)) - np.asarray(back(whole))

        return Split(features, change)


class Autoencoder(Basis):
    """`encode` gives all features, or the top ones and their indices, and `decode` takes those."""

    kind = "autoencoder"

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """See `Basis`."""
        with ExitStack() as stack:
            is_module = hasattr(self.given, "modules")
            for part in self.given.modules() if is_module else [self.given]:
                stack.callback(_put_back, vars(part), dict(vars(part)))
                vars(part).update({"training": False} if is_module else {})
            if self._weight is not None:
                import torch

                stack.enter_context(torch.no_grad())
                for buffer in self.given.buffers() if is_module else ():
                    stack.callback(buffer.copy_, buffer.clone())
            yield

    @property
    def _weight(self) -> Any:
        """One of its tensors, whose device and precision it takes. None if it takes arrays."""
        held = getattr(self.given, "state_dict", vars(self.given).copy)().values()
        return next((t for t in held if hasattr(t, "new_tensor") and t.is_floating_point()), None)

    def _split(self, rows: np.ndarray) -> Split:
        weight = self._weight

        def own(array: np.ndarray) -> Any:
            if weight is None:
                return array
            is_index = array.dtype.kind == "i"
            return (weight.new_zeros(0).long() if is_index else weight).new_tensor(array)

        code = self.given.encode(own(np.array(rows)))
        # What `encode` keeps for `decode`, such as the rows' norms, may be deleted by the latter.
        kept = dict(vars(self.given))
        parts = [
            as_array(each) for each in (code[:2] if isinstance(code, tuple) else [_full(code)])
        ]
        is_top = len(parts) == 2 and parts[1].dtype.kind in "iu"
        features: Any = parts[0]
        if is_top:
            starts = np.arange(len(rows) + 1) * parts[0].shape[1]
            entries = (parts[0].flatten(), parts[1].flatten(), starts)
            features = sparse.csr_array(entries, (len(rows), self._width()))
            features.check_format()
        wholes: list[np.ndarray] = []

        def decoded(*code: np.ndarray) -> np.ndarray:
            vars(self.given).update(kept)
            return as_array(self.given.decode(*map(own, code)))

        def change(chosen: np.ndarray, values: np.ndarray) -> np.ndarray:
            if not wholes:
                wholes.append(decoded(*parts[: 1 + is_top]))
            if is_top:
                others = np.where(np.isin(parts[1], chosen), 0, parts[0])
                added = (np.tile(each, (len(rows), 1)) for each in (values, chosen))
                edited = list(map(np.hstack, zip((others, parts[1]), added, strict=True)))
            else:
                edited = [parts[0].copy()]
                edited[0][:, chosen] = values
            return decoded(*edited) - wholes[0]

        return Split(features, change)

    def _width(self) -> int:
        if (width := getattr(self.given, "num_latents", None)) is None:
            raise NcdError(
                f"The autoencoder for layer {self.layer!r} gives its top features and their "
                "indices, so it must say how many features it has. Set its `num_latents`."
            )
        return int(width)


def as_basis(given: Any, layer: str, units: int) -> Basis:
    """Wrap what a user gave for a layer."""
    if isinstance(given, Basis):
        return given
    if hasattr(given, "encode") and hasattr(given, "decode"):
        return Autoencoder(given, layer, units)
    is_fitted = hasattr(given, "transform") and not isinstance(given, pd.DataFrame | pd.Series)
    return (Transformer if is_fitted else Matrix)(given, layer, units)


def dense(features: Any) -> np.ndarray:
    """Features as a plain array."""
    return np.asarray(features.toarray() if sparse.issparse(features) else features)


def _full(code: Any) -> Any:
    return code.to_dense() if hasattr(code, "to_dense") else code


def _put_back(attributes: dict[str, Any], earlier: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(earlier)


def _learnt(value: Any) -> Any:
    """An object as the arrays and settings that it holds."""
    if hasattr(value, "detach"):
        return as_array(value)
    if sparse.issparse(value):
        return value.toarray()
    if hasattr(value, "__qualname__") or isinstance(value, np.ufunc):
        return value.__name__
    if not hasattr(value, "__dict__") or isinstance(value, Mapping):
        return value
    own = {k: v for k, v in vars(value).items() if k[0] != "_" and k not in _CIRCUMSTANCES}
    if hasattr(value, "state_dict"):
        parts = [vars(each) for each in getattr(value, "modules", list)()]
        settings = [
            each
            for part in parts
            for key, each in part.items()
            if key[0] != "_" and key not in _CIRCUMSTANCES and isinstance(each, int | float)
        ]
        return [value.state_dict(), settings, own.get("cfg")]
    return own
