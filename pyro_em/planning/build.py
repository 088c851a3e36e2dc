"""From a program to a plan: the fastest one that the model's own `log_prob` confirms."""

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import IntractableError
from ..program import Program, Role, Site, Unit, rolled
from ..program.roles import advice_on_modes
from .assembly import from_densities, from_families, from_reruns
from .check import disagreement
from .integrals import nonlinearity
from .plan import Plan
from .quadrature import MOST_ENTRIES, quadrature_plan
from .rows import rows_of
from .tractable import all_nested, require_listable, require_tractable

MOST_MIXED = 512  # Gaussian values that a model may mix in any linear way


def make_plan(program: Program, weights: Tensor | None = None, general: bool = False, grid: int = MOST_ENTRIES) -> Plan:
    """Compile a program. `weights` has one entry for each row; `general` declines every family's statistics.

    `grid` limits the tables of quadrature.
    """
    view = program if general and not program.has_integrals else rolled(program)
    if any(site.role is Role.INTEGRATED for site in view.latents):
        try:
            return _with_integrals(program, view, weights, general, grid)
        except IntractableError as error:
            if not (advice := advice_on_modes(program)) or "roles=" in str(error):
                raise
            raise IntractableError(f"{error}{advice}") from None
    require_listable(program)
    if view is not program:
        with suppress(IntractableError):  # a loop is then taken as it is written
            if plan := _first_sound(program, view, weights, [from_families, from_densities]):
                return plan
    require_tractable(program)
    rows = rows_of(program, weights)
    reason, site = "the general path was asked for", None
    with torch.no_grad():
        for build in [from_families] * (not general) + [from_densities, from_reruns]:
            if program.tape.escaped and build is not from_reruns:
                name, how = next(iter(program.tape.escaped.items()))
                reason = f"the model takes {name!r} into Python, by `{how}`"
                continue
            try:  # recording a `log_prob` may reveal further escapes
                plan = build(program, rows, reason)
                if (site := disagreement(plan)) is None and (build is from_reruns or not program.tape.escaped):
                    return plan
                reason = f"a faster plan differed from the model's own log_prob near site {site!r}"
            except RuntimeError as error:
                if isinstance(error, IntractableError) or build is from_reruns:
                    raise
                reason = f"the model's operations cannot be batched ({str(error).splitlines()[0][:80]})"
    raise IntractableError(
        f"the log-density near site {site!r} is not a sum over independent rows of fixed functions of their own "
        "latents. Either a row uses the latents of other rows (as `z[index]` and `z.sum()` do), or the model draws "
        'random numbers outside `pyro.sample`. Reword it, or use inference="vae".'
    )


def _first_sound(program: Program, view: Program, weights: Tensor | None, builds: Sequence[Callable]) -> Plan | None:
    """The first of these plans for a view that the program's own `log_prob` confirms."""
    require_tractable(view)
    for build in builds:
        try:
            with torch.no_grad():
                plan = replace(build(view, rows_of(view, weights), "a faster plan failed its check"), program=program)
                if disagreement(plan) is None and not program.tape.escaped:
                    return plan
        except IntractableError:
            raise
        except RuntimeError:  # the model's operations cannot be batched
            continue
    return None


def _with_integrals(program: Program, view: Program, weights: Tensor | None, general: bool, grid: int) -> Plan:
    require_listable(program)
    continuous = [site for site in program.latents if site.role is Role.INTEGRATED]
    curved = {unit: reason for unit in view.units for site in unit.sites if (reason := nonlinearity(view, site))}
    if continuous and (curved or program.tape.escaped):
        reason = next(iter(curved.values()), "the model takes a value into Python")
        linear = [unit for unit in view.units if unit not in curved and not program.tape.escaped]
        kept = {site for unit in linear for site in _members(unit)}
        make = functools.partial(make_plan, general=general)
        return quadrature_plan(program, [site for site in continuous if site not in kept], reason, weights, make, grid)
    builds = [from_families] * (not general) + [functools.partial(from_families, closed=False)]
    with suppress(*[IntractableError] * any(not all_nested(view, unit) for unit in view.units)):
        if plan := _first_sound(program, _with_one_scope(view), weights, builds):
            return plan
    # The model mixes the places of a latent, as `z.cumsum(0)` and `skill[home] - skill[away]` do: all is one row.
    if program.rows == 1 and 0 < sum(site.value.numel() for site in continuous) <= MOST_MIXED:
        whole = Program(program.call, replace(program.reading, whole=frozenset(site.name for site in continuous)))
        if plan := _first_sound(whole, _with_one_scope(whole), None if weights is None else weights[:1], builds):
            return replace(plan, program=program)
    raise IntractableError(
        f"the model mixes the values of site {(continuous or view.latents)[0].name!r} across its plates, other than by "
        f"indexing it with one column. Exact EM takes that only for up to {MOST_MIXED} values that are not in the "
        'plate of the observations. Reword it, or use inference="vae".'
    )


def _members(unit: Unit) -> Sequence[Site]:
    return [site for strand in unit.timeline.strands for site in strand.members] if unit.timeline else unit.sites


def _with_one_scope(program: Program) -> Program:
    """The Gaussian sites of a unit are solved together, so they all take the states of each one's discrete latents."""
    view = copy.copy(program)
    view.scopes = {}
    for unit in program.units:
        sites = [site for site in unit.sites if program.integrals(site)]
        scope = {latent for site in sites for latent in program.scope(site)}
        view.scopes |= dict.fromkeys(sites, tuple(latent for latent in program.summed if latent in scope))
    return view
