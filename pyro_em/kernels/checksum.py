"""A checksum fast enough to take of all the data at every step."""

from typing import Any

import numpy as np

from .rows import kernel
from .threads import in_parts

_SMALL, _WORDS_FOR_A_THREAD = 4096, 750_000


@kernel
def _mix(words: Any, first: int) -> Any:
    total = np.uint64(0)
    for position in range(len(words)):
        mixed = words[position] + np.uint64(first + position) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
        total += mixed ^ (mixed >> np.uint64(29))
    return total


def checksum(array: np.ndarray, threads: int) -> tuple:
    """Something that changes if any entry, or the order of the entries, does."""
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if len(raw) <= _SMALL:
        return (raw.tobytes(),)
    words = raw[: len(raw) // 8 * 8].view(np.uint64)
    parts = max(min(threads, len(words) // _WORDS_FOR_A_THREAD), 1)
    return sum(in_parts(lambda first, last: _mix(words[first:last], first), len(words), parts)) % 2**64, raw[
        len(words) * 8 :
    ].tobytes()
