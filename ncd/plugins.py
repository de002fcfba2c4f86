"""The five plugin seams: views, reducers, scores, nulls and concepts.

A package adds a name through an entry point in the group `ncd.views`, `ncd.reducers`,
`ncd.scores`, `ncd.nulls` or `ncd.concepts`. The built-ins are added the same way. A script can
call `register`. Nothing is imported until its name is used.
"""

from ncd.core.plugins import SEAMS, available, register, resolve
from ncd.core.specs import Spec, describe

__all__ = ["SEAMS", "Spec", "available", "describe", "register", "resolve"]
