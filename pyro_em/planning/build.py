"""From a program to a plan: the fastest one that the model's own `log_prob` confirms."""

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import IntractableError
from ..posteriors import Term, engine_for
from ..posteriors.affine import Affine
from ..posteriors.gathered import Gathered
from ..posteriors.gaussian import Gaussian
from ..program import Program, Role, Site, Unit, connected, inputs_of, rolled
from .bilinear import as_bilinear, with_latents
from .chains import chain_of
from .check import disagreement
from .closed import ClosedBlock, block_key, require_one_role
from .drafts import Draft, draft_of, evidence, trace_entries
from .entries import Pool, Unsuitable
from .integrals import nonlinearity
from .linear import as_regression
from .numeric import NumericBlock
from .plan import Part, Plan
from .priors import Priors
from .quadrature import MOST_ENTRIES, quadrature_plan
from .rows import Rows, rows_of
from .sources import Arguments, Density, Reruns, Slopes, Source
from .tractable import all_nested, require_listable, require_tractable
from .widening import widened

MOST_MIXED = 512


def make_plan(program: Program, weights: Tensor | None = None, general: bool = False, grid: int = MOST_ENTRIES) -> Plan:
    """Compile a program. `weights` has one entry for each row; `general` declines every family's statistics.

    `grid` limits the tables of quadrature.
    """
    view = program if general and not program.has_integrals else rolled(program)
    if any(site.role is Role.INTEGRATED for site in view.latents):
        return _with_integrals(program, view, weights, general, grid)
    require_listable(program)
    if view is not program:
        with suppress(IntractableError):  # a loop is then taken as it is written
            if plan := _first_sound(program, view, weights, [_from_families, _from_densities]):
                return plan
    require_tractable(program)
    rows = rows_of(program, weights)
    reason, site = "the general path was asked for", None
    with torch.no_grad():
        for build in [_from_families] * (not general) + [_from_densities, _from_reruns]:
            if program.tape.escaped and build is not _from_reruns:
                name, how = next(iter(program.tape.escaped.items()))
                reason = f"the model takes {name!r} into Python, by `{how}`"
                continue
            try:  # recording a `log_prob` may reveal further escapes
                plan = build(program, rows, reason)
                if (site := disagreement(plan)) is None and (build is _from_reruns or not program.tape.escaped):
                    return plan
                reason = f"a faster plan differed from the model's own log_prob near site {site!r}"
            except RuntimeError as error:
                if isinstance(error, IntractableError) or build is _from_reruns:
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
    builds = [_from_families] * (not general) + [functools.partial(_from_families, closed=False)]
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


def _from_reruns(program: Program, rows: dict[Unit, Rows], reason: str) -> Plan:
    outers = {site: own.divisor(site) for unit, own in rows.items() for site in unit.sites}
    source = Reruns(program, outers, {site: unit.plate for unit in rows for site in unit.sites})
    numeric = NumericBlock(program.free, [source], source.log_prior if program.priors else None)
    _require_gradients(program, source)
    terms = dict(zip(source.sites, source.terms, strict=True))
    return Plan(program, program, _parts(program, rows, terms), [], numeric, None, dict.fromkeys(program.free, reason))


def _require_gradients(program: Program, source: Reruns) -> None:
    """A parameter that reaches the density only as a Python number would never move."""
    with torch.enable_grad():
        params = {name: item.value[None].clone().requires_grad_() for name, item in program.free.items()}
        forms = source.forms(params)[0].values()
        total = sum(form[0].sum() for form in forms)
        if isinstance(total, Tensor) and total.requires_grad:
            total.backward()
    for name, how in program.tape.escaped.items():
        if name in params and params[name].grad is None and how != "bool":
            raise IntractableError(
                f"parameter {name!r} reaches the model's sites only through `{how}`, so it has no gradient. "
                "Keep it a tensor, or hold it with `fixed=`."
            )


def _from_densities(program: Program, rows: dict[Unit, Rows], reason: str) -> Plan:
    sources = {
        site: Density(program, site, own.divisor(site), unit.plate) for unit, own in rows.items() for site in unit.sites
    }
    numeric = NumericBlock(program.free, list(sources.values()), _priors(program, program.priors))
    terms = {site: source.terms[0] for site, source in sources.items()}
    return Plan(program, program, _parts(program, rows, terms), [], numeric, None, dict.fromkeys(program.free, reason))


def _from_families(program: Program, rows: dict[Unit, Rows], reason: str, closed: bool = True) -> Plan:
    pool = Pool(program.free)
    drafts: dict[Site, Draft] = {}
    tabled: dict[Site, Draft] = {}
    obstacles: dict[Site, str] = {}
    for unit, own in rows.items():
        for site in unit.sites:
            draft = draft_of(program, site, own.divisor(site))
            if draft is None:
                obstacles[site] = (
                    f"site {site.name!r}, a {type(site.distribution).__name__}, has no sufficient statistics here"
                )
                continue
            draft = replace(draft, **_rows_for_floors(unit, site, own.weights))
            drafts[site] = with_latents(program, unit, draft) if program.integrals(site) else draft
            try:
                if not closed:
                    raise Unsuitable(reason)
                tabled[site] = _tabled(program, drafts[site], pool)
            except Unsuitable as problem:
                obstacles[site] = f"in site {site.name!r}, {problem}"
    priors = {}
    for site in program.priors:
        if (
            program.inputs(site) == {site.name}
            and site.mask is None
            and isinstance(site.scale, float)
            and site.scale == 1
        ):
            priors[site.name] = site.distribution
        elif program.inputs(site):
            obstacles[site] = f"site {site.name!r} is a prior or penalty with no conjugate form"

    sites = [*(site for unit in rows for site in unit.sites), *program.priors]
    uses = {site: sorted(program.inputs(site) & program.free.keys()) for site in sites}
    tabled |= widened(tabled, uses)
    groups = connected(uses)
    for group in groups:
        if all(site in program.priors for site in group) and uses[group[0]]:
            obstacles[group[0]] = f"only the prior of {group[0].name!r} uses it"
    blocks, reasons = _closed_blocks(groups, tabled, obstacles, uses, pool, priors)

    sources: dict[Site, Source] = {}
    for unit, own in rows.items():
        for site in filter(reasons.__contains__, unit.sites):
            sources[site] = (
                (Slopes if program.integrals(site) else Arguments)(program, drafts[site])
                if site in drafts
                else Density(program, site, own.divisor(site), unit.plate)
            )
    why = {name: reason for site, reason in reasons.items() for name in uses[site]}
    numeric = NumericBlock(
        {name: item for name, item in program.free.items() if name in why},
        list(sources.values()),
        _priors(program, [site for site in program.priors if site in reasons]),
    )
    terms = {site: draft.term for site, draft in tabled.items()} | {
        site: source.terms[0] for site, source in sources.items()
    }
    closed_priors = _priors(program, [site for site in program.priors if site not in reasons])
    return Plan(program, program, _parts(program, rows, terms), blocks, numeric, closed_priors, why)


def _rows_for_floors(unit: Unit, site: Site, weights: Tensor | None) -> dict[str, Any]:
    """The plate along which the site's data is a sample, and the weights there."""
    if unit.timeline or unit.picks or unit.plate is None:
        longest = max(site.plates, key=lambda plate: plate.size, default=None)
        if longest != unit.plate or unit.picks:
            return {"plate": longest}
    return {"plate": unit.plate, "row_weights": weights}


def _tabled(program: Program, draft: Draft, pool: Pool) -> Draft:
    """A copy of the draft whose arguments are tables of parameter entries, or `Unsuitable`."""
    if not draft.family.closed and not program.inputs(draft.site).isdisjoint(program.free):
        raise Unsuitable(f"the {draft.family.name} has no closed-form estimate")
    own = replace(draft, term=replace(draft.term))
    try:
        if not inputs_of(*(slot.value for slot in draft.slots.values())).isdisjoint(draft.basis):
            raise Unsuitable("its location is not linear in the parameters")
        trace_entries(own, pool)
    except Unsuitable as problem:
        try:
            if draft.basis or draft.matrix:
                return as_bilinear(program, replace(draft, term=replace(draft.term)), pool)
            return as_regression(program, replace(draft, term=replace(draft.term)), pool)
        except Unsuitable:
            raise Unsuitable(f"an argument is not a table of parameters: {problem}") from None
    return own


def _closed_blocks(
    groups: list[list[Site]],
    tabled: dict[Site, Draft],
    obstacles: dict[Site, str],
    uses: dict[Site, list[str]],
    pool: Pool,
    priors: dict[str, Any],
) -> tuple[list[ClosedBlock], dict[Site, str]]:
    """Blocks for the groups that have a closed form, and for each site of the others, why its group has none."""
    while True:
        reasons: dict[Site, str] = {}
        for group in groups:
            if reason := next((obstacles[site] for site in group if site in obstacles), None):
                reasons |= dict.fromkeys(group, reason)
        alike: dict[tuple, list[Draft]] = {}
        for site, draft in tabled.items():
            if site not in reasons:
                alike.setdefault(block_key(draft), []).append(draft)
        try:
            blocks = [ClosedBlock(drafts, pool, priors) for drafts in alike.values()]
            require_one_role(blocks, pool, priors)
        except Unsuitable as problem:
            obstacles[next(site for site, names in uses.items() if problem.parameter in names)] = str(problem)
        else:
            return blocks, reasons


def _priors(program: Program, sites: list[Site]) -> Priors | None:
    return Priors(program, sites) if sites else None


def _gathered(term: Term, unit: Unit, site: Site) -> Term:
    assert unit.plate is not None
    group = unit.row_of[site][(..., *[None] * (len(term.shape) - len(site.shape)))]
    return Gathered(
        term.name, term.scope, (unit.plate,), (unit.rows,), (0,), term.cells, term.cell, inner=term, group=group
    )


def _parts(program: Program, rows: dict[Unit, Rows], terms: dict[Site, Term]) -> list[Part]:
    parts = []
    for unit, own in rows.items():
        by_site = [[terms[site], *([] if site.label is None else [evidence(program, site)])] for site in unit.sites]
        if unit.timeline is None:
            for site, some in zip(unit.sites, by_site, strict=True):
                if unit.row_of and site not in own.latents and not some[0].integrals:
                    some[0] = _gathered(some[0], unit, site)
            latents, flat = own.latents, [term for some in by_site for term in some]
            sites = {term: site for site in unit.sites if isinstance(term := terms[site], Affine) and term.integrals}
            engine = (
                Gaussian(unit, flat, sites, latents, own.weights)
                if sites
                else engine_for(flat, latents, unit.plate, own.weights)
            )
        else:
            latents = [variable.site for variable in unit.timeline.variables]
            engine = chain_of(program, unit, by_site, own.weights)
        parts.append(Part(engine, latents, unit, own.scale, own.weights))
    return parts
