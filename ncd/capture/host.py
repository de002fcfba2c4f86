"""Copies rows from the model's device to the host."""

from functools import cache
from typing import Any

import numpy as np
import torch


def to_host(rows: torch.Tensor) -> "np.ndarray | PendingCopy":
    """The rows as an array that may share their memory, or as a copy that is on its way."""
    return PendingCopy(rows) if rows.is_cuda else rows.numpy(force=True)


class PendingCopy:
    """Rows that leave a CUDA device through pinned memory, while the next batch runs."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.shape, stream = tuple(rows.shape), _copy_stream(rows.device)
        # The next batch may overwrite `rows` before the copy has read them.
        private = rows.clone(memory_format=torch.contiguous_format)
        self._host = torch.empty(rows.shape, dtype=rows.dtype, device="cpu", pin_memory=True)
        stream.wait_stream(torch.cuda.current_stream(rows.device))
        with torch.cuda.stream(stream):
            self._host.copy_(private, non_blocking=True)
        private.record_stream(stream)
        self._copied = stream.record_event()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self._copied.synchronize()
        return np.array(self._host.numpy(), dtype, copy=copy)


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
