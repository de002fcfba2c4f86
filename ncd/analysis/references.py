"""Makes the `Reference` that suits a dissection."""

from concurrent.futures import Executor
from typing import Any

from ncd.analysis.annotated.reference import AnnotatedReference
from ncd.analysis.compatibility import Allow
from ncd.analysis.dissection import Dissection, require_dissection
from ncd.analysis.reference import Options, Reference, as_dissected
from ncd.concepts import Annotations
from ncd.core.errors import NcdError
from ncd.store.activations import Activations


def beside(
    found: Dissection,
    acts: Activations,
    executor: Executor | None,
    allow: Allow = (),
    **options: Any,
) -> Reference:
    """Set any activations of the same layers beside a dissection. `Options` lists the options."""
    require_dissection(found)
    kind = AnnotatedReference if isinstance(found.concepts, Annotations) else Reference
    return kind(found, acts, executor, allow, Options(**options))


def dissected(
    found: Dissection, acts: Activations, executor: Executor | None, **options: Any
) -> Reference:
    """Take the activations that were dissected, and refuse any others."""
    require_dissection(found)
    made = beside(found, as_dissected(found, acts), executor, same_samples=True, **options)
    if not made.is_dissected():
        raise NcdError(
            "This needs the activations that were dissected, and these have other class "
            "counts or values. Pass those, with the same `select`."
        )
    return made
