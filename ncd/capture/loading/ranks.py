"""How the ranks of a job talk to each other, such that an error on one is an error on all."""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ncd.core.errors import NcdError

# Ranks may finish days apart. One that dies is noticed at once, as its connections close.
_TIMEOUT = timedelta(days=14)
_POLL_SECONDS = 1


class Ranks:
    """The processes that share a recording. Without a group, this process is the only one.

    Ranks vote in rounds on whether they are still working, and whether they have failed. All see
    the same outcome of a round, so all agree on when to exchange values or errors.

    Attributes:
        own: This process's rank.
        count: The number of ranks.
    """

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.own, self.count = (dist.get_rank(), dist.get_world_size()) if group else (0, 1)
        self._round: tuple[Any, torch.Tensor] | None = None
        self._polled, self._stopped = time.monotonic(), False

    def exchange(self, value: Any = None) -> list[Any]:
        """Wait for all ranks, and return each one's value. Raises if one has failed."""
        if not self._group:
            return [value]
        message = pickle.dumps(value)  # here, where an error can still be told to the others
        self._wait(failed=False)
        return [pickle.loads(each) for each in self._gather(message)]

    def deal(self, values: list[Any]) -> Any:
        """Give each rank its own one of rank 0's values."""
        messages, received = [pickle.dumps(each) for each in values], [b""]
        self._wait(failed=False)
        with self._connected():
            dist.scatter_object_list(received, messages or None, 0, self._group)
        return pickle.loads(received[0])

    def poll(self) -> None:
        """Raise if another rank has failed, so that it need not wait for hours. Never blocks."""
        if not self._group or time.monotonic() - self._polled < _POLL_SECONDS:
            return
        self._polled = time.monotonic()
        if self._round and self._round[0].is_completed() and self._outcome()[1]:
            self._raise_failure()
        if not self._round:
            self._vote(working=True, failed=False)

    def report(self, error: BaseException) -> None:
        """Tell the other ranks of an error, unless it came from them."""
        if self._stopped:
            return
        kind = type(error) if isinstance(error, NcdError) else NcdError
        cause = str(error) if isinstance(error, NcdError) else f"{type(error).__name__}: {error}"
        with suppress(NcdError):  # this rank raises its own error
            self._wait(failed=True)
            self._gather(kind(f"Rank {self.own} failed. {cause}"))

    def _wait(self, *, failed: bool) -> None:
        """Vote until no rank is working, or one has failed."""
        while True:
            if not self._round:
                self._vote(working=False, failed=failed)
            working, any_failed = self._outcome()
            if any_failed and not failed:
                self._raise_failure()
            if any_failed or not working:
                return

    def _vote(self, *, working: bool, failed: bool) -> None:
        votes = torch.tensor([working, failed], dtype=torch.int64, device="cpu")
        with self._connected():
            self._round = dist.all_reduce(votes, group=self._group, async_op=True), votes

    def _outcome(self) -> list[int]:
        assert self._round
        (work, votes), self._round = self._round, None
        with self._connected():
            work.wait()
        return votes.tolist()

    def _raise_failure(self) -> None:
        self._stopped = True
        raise next(error for error in self._gather(None) if error)

    def _gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.count
        with self._connected():
            dist.all_gather_object(values, value, self._group)
        return values

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._stopped = True
            raise NcdError(
                "Another rank has died or cannot be reached. Start the job again, with as many "
                "ranks and resume=True: finished work is kept."
            ) from error


@contextmanager
def joined_ranks(shared: bool) -> Iterator[Ranks]:
    """Join all ranks of the job if the work is `shared`. They leave together, or all raise."""
    if not (shared and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        yield Ranks()
        return
    # The job's own group may be NCCL, which needs a GPU per rank and aborts after ten minutes.
    group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    ranks = Ranks(group)
    try:
        yield ranks
        ranks.exchange()
    except BaseException as error:
        ranks.report(error)
        raise
    finally:
        dist.destroy_process_group(group)
