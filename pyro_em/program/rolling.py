"""A program as planning sees it: with its chains rolled up, and its groups as rows."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

from .groups import grouped
from .hidden import hides_chain, roll_hidden
from .loops import roll_loops
from .program import Program, Unit
from .scope import uncollected
from .sites import Role
from .templates import Irregular


@uncollected()
def rolled(program: Program) -> Program:
    """A view in which each chain is one unit with a `timeline`, and long data has `picks`; or the program itself."""
    if program.tape.escaped:
        return program
    units: list[Unit] = []
    # Series that are written one after another share a timeline, and so a pass of the kernel.
    for _, group in itertools.groupby(program.units, key=_kind):
        units += _rolled_units(program, list(group))
    units = [grouped(program, unit) for unit in units]
    timelines = [unit.timeline for unit in units if unit.timeline]
    if not timelines and not any(unit.picks for unit in units):
        return program
    view = copy.copy(program)
    view.units, view.priors, view.scopes = units, program.priors, {}
    view.sites = [*program.priors, *(site for unit in units for site in unit.sites)]
    view.latents = [
        site for unit in units if not unit.timeline for site in unit.sites if site.role is not Role.OBSERVED
    ]
    view.latents += [lag for timeline in timelines for variable in timeline.variables for lag in variable.lags]
    for derived in ("summed", "_order"):
        vars(view).pop(derived, None)
    return view


def _kind(unit: Unit) -> object:
    if unit.plate is not None:
        return unit
    return any(map(hides_chain, unit.sites)), any(site.role is not Role.OBSERVED for site in unit.sites)


def _rolled_units(program: Program, units: Sequence[Unit]) -> Iterator[Unit]:
    hidden = any(map(hides_chain, units[0].sites))
    if not hidden and all(site.role is Role.OBSERVED for site in units[0].sites):
        yield from units
        return
    with suppress(Irregular):
        series = [sorted(unit.sites, key=program.position.__getitem__) for unit in units]
        timeline = (roll_hidden if hidden else roll_loops)(program, series)
        sites = tuple(strand.site for strand in timeline.strands)
        if (
            all(variable.site.plates[1:] == timeline.plates for variable in timeline.variables)
            and all(set(timeline.plates) <= set(site.plates) for site in sites)
            and units[0].plate in (None, *timeline.plates)
        ):
            yield Unit(sites, units[0].plate, timeline)
            return
    for unit in units:
        yield from _rolled_units(program, [unit]) if len(units) > 1 else [unit]
