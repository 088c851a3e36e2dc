"""The processes that fit together, on `torch.distributed`. What fails on one of them is raised on all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as td
from torch import Tensor

Result = TypeVar("Result")
_PASSED_ON = ValueError, TypeError, torch.linalg.LinAlgError  # the types that callers tell apart


class Ranks:
    """Every rank of the default process group, or this process alone."""

    def __init__(self, distributed: bool = False) -> None:
        if distributed and not (td.is_available() and td.is_initialized()):
            raise ValueError(
                "distributed=True needs a process group: start the script with `torchrun`, and call "
                '`torch.distributed.init_process_group("gloo")` first'
            )
        if distributed and "cpu:" not in td.get_backend_config():
            raise ValueError(
                "distributed=True sums statistics on the CPU, and this process group has no backend for that. "
                'Use `init_process_group("cpu:gloo,cuda:nccl")`.'
            )
        self.rank, self.size = (td.get_rank(), td.get_world_size()) if distributed else (0, 1)

    def share(self, work: Callable[[], Result]) -> list[Result]:
        """What `work` gives on each rank, in order."""
        if self.size == 1:
            return [work()]
        result, error = _attempt(work)
        return self._exchange(result, error)

    def own(self, work: Callable[[], Result]) -> Result:
        """What `work` gives on this rank, once it has gone well on all."""
        found: list[Result] = []
        self.share(lambda: found.append(work()))
        return found[0]

    def first(self, work: Callable[[], Result], rank: int = 0) -> Result:
        """What `work` gives on one rank, the only one to do it."""
        return self.share(lambda: work() if self.rank == rank else None)[rank]  # type: ignore[return-value]

    def total(self, work: Callable[[], Tensor], size: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """The sum over the ranks of the `size` numbers that `work` gives, by one all-reduce."""
        if self.size == 1:
            return work()
        numbers, error = _attempt(work)
        buffer = torch.zeros(size + 1, dtype=dtype)
        if error is None:
            buffer[:size] = numbers
        buffer[size] = error is not None
        with self._watched():
            td.all_reduce(buffer)
        if buffer[size]:
            self._exchange(None, error)
        return buffer[:size]

    def _exchange(self, result: Any, error: Exception | None) -> list:
        kind = next((kind for kind in _PASSED_ON if isinstance(error, kind)), RuntimeError)
        found: list[Any] = [None] * self.size
        with self._watched():
            td.all_gather_object(found, (result, error and (kind, str(error))))
        if error is not None:
            raise error
        for rank, (_, failure) in enumerate(found):
            if failure:
                raise failure[0](f"on rank {rank}: {failure[1]}")
        return [result for result, _ in found]

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ConnectionError(
                f"rank {self.rank} of {self.size} lost contact with another, which has died, has not answered within "
                "the process group's timeout, or did not make this call. Start all the ranks again; a fit with "
                "`checkpoint=` resumes where it was."
            ) from error


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error
