"""The padding masks that a model hands to its own modules."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from ncd.capture.calling import keywords_of

_NAMES = ("tgt_key_padding_mask", "src_key_padding_mask", "key_padding_mask", "attention_mask")


class InnerMasks:
    """Watches the modules that take a mask.

    Attributes:
        latest: The real positions, by the last `items × positions` mask of this pass.
        seen: All such masks of this pass.
    """

    def __init__(self) -> None:
        self.is_watched = False
        self.seen: list[torch.Tensor] = []
        self.latest: torch.Tensor | None = None

    def attach(self, model: nn.Module, stack: ExitStack) -> None:
        """Add the hooks, until the stack closes."""
        self.is_watched = True
        for module in model.modules():
            keywords = keywords_of(module)
            if name := next((each for each in _NAMES if each in keywords), None):
                hook = partial(self._note, name, keywords)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def clear(self) -> None:
        """Begin a pass."""
        self.seen, self.latest = [], None

    def _note(self, name: str, keywords: list[str], _module: Any, args: Any, kwargs: Any) -> None:
        given = dict(zip(keywords, args, strict=False)) | kwargs
        query, key, mask = given.get("query"), given.get("key"), given.get(name)
        if query is not key and not (query.shape == key.shape and torch.equal(query, key)):  # type: ignore[union-attr, arg-type]
            return  # the mask is about another sequence
        if torch.is_tensor(mask) and mask.ndim == 2:
            is_inverse = name != "attention_mask" or bool((mask < 0).any())
            self.latest = mask == 0 if is_inverse else mask != 0
            self.seen.append(self.latest)
        elif mask is None and name != "attention_mask":
            self.latest = None
