"""From a user's arguments to a program, and whether its rows may be taken apart."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..data import TextError, convert
from ..errors import DataError
from .program import Program
from .recording import record
from .run import Call, Reading
from .sites import MOST_STATES, Role, Site


def load_program(
    model: Callable[..., Any],
    args: tuple,
    kwargs: Mapping[str, Any],
    reading: Reading | None = None,
    roles: Mapping[str, str] | None = None,
    strict: bool = True,
) -> Program:
    """Copy the data into tensors and read the model on them. Unless `strict`, `roles` may name absent sites."""
    faults: list[TextError] = []

    def tensor(item: Any) -> Any:
        try:
            return convert(item)
        except TextError as error:
            faults.append(error)
            return error.stand_in

    call = Call(model, tuple(map(tensor, args)), {name: tensor(item) for name, item in kwargs.items()})
    if not faults:
        return record(call, reading, roles, strict)
    with suppress(Exception):  # the model is run only to learn which site takes the text
        try:
            record(call, reading, roles, strict)
        except DataError as error:
            faults.insert(0, TextError(f"site {error.site!r}: {faults[0]}"))
    raise ValueError(str(faults[0]))


def site_reducing_rows(program: Program, values: Mapping[str, Tensor] | None = None) -> str | None:
    """A site whose density for one row depends on the other rows, as after `x - x.mean()`; None if none is found.

    The model is run on the first rows, then on the first half of those, and the shared rows are compared.
    """
    plate = program.row_plate
    if plate is None or plate.size < 2 or program.tape.random:
        return None
    counts = min(plate.size, 512), min(plate.size, 512) // 2
    # Initial values such as a slope of 0 would hide a covariate.
    generator = torch.Generator().manual_seed(0)
    nudged = {name: item.nudged((values or {}).get(name, item.value), generator) for name, item in program.free.items()}
    try:
        more, fewer = (_densities(program, nudged, count) for count in counts)
    except (RuntimeError, ValueError, IndexError):  # the model holds sizes or data of its own
        return None
    for (site, whole), (_, part) in zip(more, fewer, strict=False):
        axes = [site.axis(own) for own in site.plates if own.dim == plate.dim and own.size == counts[0]]
        if axes and whole.dim() == part.dim() and part.shape[axes[0]] == counts[1]:
            shared = whole.narrow(axes[0], 0, counts[1])
            if shared.shape != part.shape or not torch.allclose(shared, part, 1e-9, 1e-9, equal_nan=True):
                return site.name
    return None


def require_separate_rows(program: Program, values: Mapping[str, Tensor] | None, purpose: str) -> None:
    """Raise if `purpose`, which takes other rows than the model was written for, would change its meaning."""
    if name := site_reducing_rows(program, values):
        raise DataError(
            name,
            f"its density for one row depends on the other rows, as after `x - x.mean()`, so {purpose} would change "
            "the model. Compute such summaries once, outside the model, and pass them in.",
        )


def _densities(program: Program, values: Mapping[str, Tensor], count: int) -> list[tuple[Site, Tensor]]:
    last = {site.name: site.spread(site.states[-1:])[0] for site in program.summed if site.num_states <= MOST_STATES}
    with torch.no_grad():
        run = program.run(values, last, program.take(slice(count)))
        with run.mode:
            return [(site, site.log_prob().expand(site.shape)) for site in run.sites if site.role is not Role.MODE]
