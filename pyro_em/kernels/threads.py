"""Run a kernel, which holds no GIL, on several threads."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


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
