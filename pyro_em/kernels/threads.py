"""Run a kernel, which holds no GIL, on several threads."""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch

Result = TypeVar("Result")
_borrowed: ContextVar[int] = ContextVar("borrowed", default=0)


def available() -> int:
    """How many threads to use: as many as the user lets torch use."""
    return _borrowed.get() or torch.get_num_threads()


@contextmanager
def borrowed(wanted: bool = True) -> Iterator[None]:
    """Keep torch to one thread. Its workers spin long after each small operation, on the cores that kernels need."""
    previous, token = torch.get_num_threads(), _borrowed.set(available())
    torch.set_num_threads(1 if wanted else previous)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
        _borrowed.reset(token)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="pyro_em")


if hasattr(os, "register_at_fork"):  # a forked child has the pool, but not its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def in_parts(work: Callable[[int, int], Result], size: int, parts: int) -> list[Result]:
    """`work(first, last)` on equal parts of `range(size)`, one a thread. The split is fixed, so sums are repeatable."""
    edges = [size * part // parts for part in range(parts + 1)]
    others = [_pool().submit(work, edges[part], edges[part + 1]) for part in range(1, parts)]
    return [work(0, edges[1]), *(future.result() for future in others)]
