"""Whether a model's rows may be taken apart, or each one's density depends on the others."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from ..errors import DataError
from .program import Program
from .sites import MOST_STATES, Plate, Role


def site_reducing_rows(
    program: Program, values: Mapping[str, Tensor] | None = None, or_order: bool = False
) -> str | None:
    """A site whose density for one row depends on the other rows, as after `x - x.mean()`; None if none is found.

    A few rows are scored among different companions: fewer of them, and copies of themselves. With `or_order` they
    are also moved, which finds a lag or a use of the row's position.
    """
    plate = max((unit.plate for unit in program.units if unit.plate), key=lambda plate: plate.size, default=None)
    if plate is None or plate.size < 2 or program.tape.random:
        return None
    # Initial values such as a slope of 0 would hide a covariate.
    generator = torch.Generator().manual_seed(0)
    nudged = program.nudged(generator, values=values)
    for count in dict.fromkeys([min(plate.size, 512), plate.size]):
        rows, few = torch.arange(count), min(count // 2, 8)
        # The last rows keep their nearest predecessors, so a lag is not taken for a summary.
        trials = [
            (rows % few, rows[:few]),
            (count - 1 - rows.flip(0) % few, rows[count - (few + 1) // 2 :]),
            (rows[: count // 2], rows[:few]),
        ]
        with suppress(RuntimeError, ValueError, IndexError):  # the model holds sizes of its own: keep them
            whole = _densities(program, nudged, rows, plate)
            for companions, shared in trials:
                for name, part in _densities(program, nudged, companions, plate).items():
                    if not torch.allclose(whole[name][shared], part[shared], 1e-9, 1e-9, equal_nan=True):
                        return name[0]
            order = torch.randperm(count, generator=generator)
            for name, part in _densities(program, nudged, order, plate).items() if or_order else ():
                if not torch.allclose(whole[name][order], part, 1e-9, 1e-9, equal_nan=True):
                    return name[0]
            break
    return None


def require_separate_rows(program: Program, values: Mapping[str, Tensor] | None, purpose: str) -> None:
    """Raise if `purpose`, which takes other rows than the model was written for, would change its meaning."""
    if name := site_reducing_rows(program, values):
        raise DataError(
            name,
            f"its density for one row depends on the other rows, as after `x - x.mean()`, so {purpose} would change "
            "the model. Compute such summaries once, outside the model, and pass them in.",
        )


def require_rows_alone(program: Program, purpose: str) -> None:
    """Raise unless each row has one density, whatever its company and its position."""
    if site_reducing_rows(program, None, or_order=True):
        raise dependent_rows(program, purpose)


def dependent_rows(program: Program, purpose: str) -> DataError:
    """The error for a model whose rows turned out not to stand alone."""
    observed = [site.name for site in program.sites if site.role is Role.OBSERVED or site.label is not None]
    return DataError(
        site_reducing_rows(program, None, or_order=True) or observed[-1],
        "its density for one row depends on the other rows, their number or its position, as after `x - x.mean()`, "
        f"`x.roll(1)` or `torch.arange(len(x))`, so {purpose} would change the model. Compute such columns and "
        "summaries once, outside the model, and pass them in.",
    )


def _densities(program: Program, values: Mapping[str, Tensor], rows: Tensor, plate: Plate) -> dict[tuple, Tensor]:
    """The log-densities of the sites in a plate, on these rows of the arguments, with the rows first."""
    last = {site.name: site.spread(site.states[-1:])[0] for site in program.summed if site.num_states <= MOST_STATES}
    with torch.no_grad():
        run = program.run(values, last, program.take(rows, plate.size))
        own = Plate(plate.dim, len(rows))
        sites = [site for site in run.sites if site.role is not Role.MODE and own in site.plates]
        with run.mode:
            return {
                (site.name, site.role): site.log_prob().expand(site.shape).movedim(site.axis(own), 0) for site in sites
            }
