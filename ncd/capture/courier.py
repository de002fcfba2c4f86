"""Carries rows from the model's device to the writer."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ncd.store.journal import Columns
from ncd.store.writer import Writer


class Courier:
    """Rows on the CPU are copied at once, before an in-place operation can change them.

    Rows on a CUDA device travel through pinned memory on a stream of their own, and reach the
    writer once the next batch has been launched.
    """

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self._streams: dict[torch.device, Any] = {}
        self._copies: list[tuple[str, torch.Tensor, Any]] = []
        self._batches: deque[Callable[[], None]] = deque()

    def send(self, layer: str, rows: torch.Tensor) -> None:
        """Take a layer's rows of the current batch."""
        if not rows.is_cuda:
            self.writer.add(layer, rows.numpy(force=True))
            return
        if rows.device not in self._streams:
            self._streams[rows.device] = torch.cuda.Stream(rows.device)
        stream = self._streams[rows.device]
        private = rows.clone(memory_format=torch.contiguous_format)
        host = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True)
        stream.wait_stream(torch.cuda.current_stream(rows.device))
        with torch.cuda.stream(stream):
            host.copy_(private, non_blocking=True)
        private.record_stream(stream)
        self._copies.append((layer, host, stream.record_event()))

    def end_batch(self, index: int, fingerprint: int, columns: Columns) -> None:
        """Close the current batch, and deliver the one before it."""
        copies, self._copies = self._copies, []

        def deliver() -> None:
            for layer, host, copied in copies:
                copied.synchronize()
                self.writer.add(layer, host.numpy())
            self.writer.end_batch(index, fingerprint, columns)

        self._batches.append(deliver)
        self.drain(leave=1 if copies else 0)

    def drain(self, leave: int = 0) -> None:
        """Deliver the batches that are still on their way."""
        while len(self._batches) > leave:
            self._batches.popleft()()
