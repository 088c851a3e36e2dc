"""From Pyro's message for a sample statement to a site."""

import functools
import math
import sys
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.markov_messenger import MarkovMessenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from ..errors import DataError
from .shapes import broadcast_shape
from .sites import Plate, Role, Site

Shape = tuple[int, ...]


def append_dims(tensor: Any, count: int) -> Any:
    """A mask or scale, with trailing dimensions of size 1."""
    return tensor[(..., *[None] * count)] if count and isinstance(tensor, Tensor) else tensor


def for_batch(tensor: Any, count: int) -> Any:
    """The inverse of `append_dims`."""
    for _ in range(min(count, tensor.dim()) if isinstance(tensor, Tensor) else 0):
        tensor = tensor[..., 0]
    return tensor


def peel(fn: Any, mask: Any, rank: int) -> tuple[Any, Tensor | None, int]:
    """The distribution inside its wrappers, their masks joined, and the dimensions that `to_event` took."""
    if isinstance(mask, bool):
        mask = None if mask else torch.tensor(False)
    if isinstance(fn, torch.distributions.Independent):
        count = fn.reinterpreted_batch_ndims
        return peel(fn.base_dist, append_dims(mask, count), rank + count)
    if isinstance(fn, MaskedDistribution):
        return peel(fn.base_dist, fn._mask if mask is None else mask & fn._mask, rank)
    if isinstance(fn, ExpandedDistribution):
        return peel(fn.base_dist, mask, rank)
    return fn, mask, rank


def _statement() -> int:
    """A number for the place from which `pyro.sample` was called, through the callers up to the run."""
    frame: Any = sys._getframe(3)
    places = []
    while frame is not None and frame.f_globals.get("__package__") != __package__:
        places.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return hash(tuple(places))


def describe(msg: dict, value: Tensor | None) -> Site:
    """The site of a sample statement, as if observed. Data whose shape does not suit it is a `DataError`."""
    name, fn, frames = msg["name"], msg["fn"], msg["cond_indep_stack"]
    base, mask, rank = peel(fn, msg["mask"], 0)
    with torch._C.DisableTorchFunction():
        given, masked = None if value is None else value.shape, None if mask is None else mask.shape
    declared = tuple([(frame.dim, frame.name) for frame in frames if frame.vectorized])
    try:
        shape, plates = _layout(
            given,
            tuple(fn.batch_shape),
            tuple(fn.event_shape),
            masked,
            len(base.event_shape),
            rank,
            declared,
            isinstance(base, dist.Unit),
            hasattr(base, "duration"),
        )
    except ValueError as error:
        raise DataError(name, str(error)) from None
    turn, conditioned = None, False
    for handler in _PYRO_STACK:
        if isinstance(handler, MarkovMessenger):
            turn = handler._pos
        elif isinstance(handler, ConditionMessenger) and name in handler.data:
            conditioned = True
    return Site(
        name,
        Role.OBSERVED,
        base,
        value,  # type: ignore[arg-type]  # a latent's is filled in when it is drawn
        shape,
        rank,
        plates,
        tuple([(frame.name, frame.counter) for frame in frames if not frame.vectorized]),
        mask,
        append_dims(msg["scale"], rank),
        turn=turn,
        statement=_statement(),
        conditioned=conditioned,
    )


@functools.lru_cache(maxsize=256)  # the turns of a loop ask the same
def _layout(
    data: Shape | None,
    batch: Shape,
    event: Shape,
    mask: Shape | None,
    own_event: int,
    rank: int,
    frames: tuple[tuple[int, str], ...],
    may_be_empty: bool,
    is_series: bool,
) -> tuple[Shape, tuple[Plate, ...]]:
    """The shape of a site's log-density, and its plates. `own_event` and `rank` count the dimensions of `event`."""
    given = batch + event if data is None else tuple(data)
    mismatch = f"the data has shape {given}, but the distribution has batch shape {batch} and event shape {event}"
    if math.prod(given) == 0 and not may_be_empty:
        raise ValueError(f"the data has shape {given}, so there are no rows to fit")
    # An event of size 1 stretches to any length, unless it would swallow the rows. Pyro's HMMs rely on that.
    stretches = len(given) > len(event) or not batch or is_series
    ends = zip(reversed(given), reversed(event), strict=False)
    if len(given) < len(event) or any(have != want and not (want == 1 and stretches) for have, want in ends):
        raise ValueError(f"{mismatch}. Reshape the data, or change `.to_event()`.")
    try:
        whole = broadcast_shape(given, batch + event)
        shape = broadcast_shape(whole[: len(whole) - own_event], mask or ())
    except ValueError:
        masked = "" if mask is None else f" and a mask of shape {tuple(mask)}"
        raise ValueError(f"{mismatch}{masked}. Reshape the data, or change the plate.") from None
    declared = dict(frames)
    sizes = dict(enumerate(shape[: len(shape) - rank], rank - len(shape)))
    own = dict(enumerate(given[: len(given) - len(event)], len(event) - len(given)))
    # A column (N, 1) against a vector (N,): the data is repeated along one dimension that is as long as another.
    squared = any(
        size > 1 and own.get(dim, 1) == 1 and own.get(other) == size and not {dim, other} <= declared.keys()
        for dim, size in sizes.items()
        for other in sizes
    )
    if squared or (declared and any(size > 1 and dim < min(declared) for dim, size in sizes.items())):
        raise ValueError(
            f"{mismatch}, which broadcast to {whole}: more dimensions than the site has plates. "
            "If a column has shape (N, 1), pass it as (N,); if a row is a vector, use `.to_event(1)`."
        )
    plates = (Plate(dim, size, declared.get(dim, "")) for dim, size in sizes.items() if size > 1 or dim in declared)
    return shape, tuple(plates)
