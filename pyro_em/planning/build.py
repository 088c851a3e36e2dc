"""From a program to a plan: the fastest one that the model's own `log_prob` confirms."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import IntractableError
from ..posteriors import Term, engine_for
from ..program import Program, Site, Unit, connected, rolled
from .chains import chain_of
from .check import disagreement
from .closed import ClosedBlock, block_key, require_one_role
from .drafts import Draft, draft_of, evidence, trace_entries
from .entries import Pool, Unsuitable
from .linear import as_regression
from .numeric import NumericBlock
from .plan import Part, Plan
from .priors import Priors
from .rows import Rows, rows_of
from .sources import Arguments, Density, Reruns, Source
from .tractable import require_tractable


def make_plan(program: Program, weights: Tensor | None = None, general: bool = False) -> Plan:
    """Compile a program. `weights` has one entry for each row; `general` declines every family's statistics."""
    require_tractable(program)
    if not general and (view := rolled(program)) is not program:
        for build in (_from_families, _from_densities):
            with torch.no_grad(), suppress(RuntimeError, IntractableError):  # the loop is then taken as it is written
                plan = replace(build(view, rows_of(view, weights), "a faster plan failed its check"), program=program)
                if disagreement(plan) is None and not program.tape.escaped:
                    return plan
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


def _from_families(program: Program, rows: dict[Unit, Rows], _: str) -> Plan:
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
            drafts[site] = replace(draft, plate=unit.plate, row_weights=own.weights)
            try:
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
    groups = connected(uses)
    for group in groups:
        if all(site in program.priors for site in group) and uses[group[0]]:
            obstacles[group[0]] = f"only the prior of {group[0].name!r} uses it"
    blocks, reasons = _closed_blocks(groups, tabled, obstacles, uses, pool, priors)

    sources: dict[Site, Source] = {}
    for unit, own in rows.items():
        for site in filter(reasons.__contains__, unit.sites):
            sources[site] = (
                Arguments(program, drafts[site])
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


def _tabled(program: Program, draft: Draft, pool: Pool) -> Draft:
    """A copy of the draft whose arguments are tables of parameter entries, or `Unsuitable`."""
    if not draft.family.closed and not program.inputs(draft.site).isdisjoint(program.free):
        raise Unsuitable(f"the {draft.family.name} has no closed-form estimate")
    copy = replace(draft, term=replace(draft.term))
    try:
        trace_entries(copy, pool)
    except Unsuitable as problem:
        try:
            return as_regression(program, replace(draft, term=replace(draft.term)), pool)
        except Unsuitable:
            raise Unsuitable(f"an argument is not a table of parameters: {problem}") from None
    return copy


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


def _parts(program: Program, rows: dict[Unit, Rows], terms: dict[Site, Term]) -> list[Part]:
    parts = []
    for unit, own in rows.items():
        by_site = [[terms[site], *([] if site.label is None else [evidence(program, site)])] for site in unit.sites]
        if unit.timeline is None:
            latents = own.latents
            engine = engine_for([term for some in by_site for term in some], latents, unit.plate, own.weights)
        else:
            latents = [variable.site for variable in unit.timeline.variables]
            engine = chain_of(program, unit, by_site, own.weights)
        parts.append(Part(engine, latents, unit, own.scale, own.weights))
    return parts
