"""Three ways to make a plan's terms and M-steps, from the fastest to the most general."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import IntractableError
from ..families.gaussian import MultivariateNormal, Normal
from ..program import Program, Site, Unit, connected, inputs_of
from .basis import with_latents
from .bilinear import as_bilinear
from .closed import ClosedBlock, block_key, require_one_role
from .drafts import Draft, draft_of, trace_entries
from .engines import parts_of
from .entries import Pool, Unsuitable
from .numeric import NumericBlock
from .plan import Plan
from .priors import Priors
from .regression import as_regression
from .rows import Rows
from .sources import Arguments, Density, Reruns, Slopes, Source, Traced
from .widening import widened


def from_reruns(program: Program, rows: dict[Unit, Rows], reason: str) -> Plan:
    """A plan that runs the model itself for each combination of states."""
    outers = {site: own.divisor(site) for unit, own in rows.items() for site in unit.sites}
    source = Reruns(program, outers, {site: unit.plate for unit in rows for site in unit.sites})
    numeric = NumericBlock(program.free, [source], source.log_prior if program.priors else None)
    _require_gradients(program, source)
    terms = dict(zip(source.sites, source.terms, strict=True))
    return Plan(
        program, program, parts_of(program, rows, terms), [], numeric, None, dict.fromkeys(program.free, reason)
    )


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


def from_densities(program: Program, rows: dict[Unit, Rows], reason: str) -> Plan:
    """A plan that replays each site's own `log_prob`."""
    sources = {
        site: Density(program, site, own.divisor(site), unit.plate) for unit, own in rows.items() for site in unit.sites
    }
    numeric = NumericBlock(program.free, list(sources.values()), _priors(program, program.priors))
    terms = {site: source.terms[0] for site, source in sources.items()}
    return Plan(
        program, program, parts_of(program, rows, terms), [], numeric, None, dict.fromkeys(program.free, reason)
    )


def from_families(program: Program, rows: dict[Unit, Rows], reason: str, closed: bool = True) -> Plan:
    """A plan on the families' statistics, with a closed-form M-step wherever that holds and is wanted."""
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
            if site not in drafts:
                sources[site] = Density(program, site, own.divisor(site), unit.plate)
            elif site in tabled and _is_wide(unit, tabled[site]):
                sources[site] = Traced(program, replace(tabled[site], slots=drafts[site].slots), pool)
            else:
                sources[site] = (Slopes if program.integrals(site) else Arguments)(program, drafts[site])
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
    return Plan(program, program, parts_of(program, rows, terms), blocks, numeric, closed_priors, why)


def _is_wide(unit: Unit, draft: Draft) -> bool:
    """Whether each entry of a lone row has more Gaussian values than statistics, as under a running sum of shocks."""
    values = max(map(len, draft.basis.values()), default=1) - 1
    plain = not any(entries.slack for entries in draft.entries.values())
    return unit.plate is None and not unit.timeline and plain and values > draft.width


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
            on_grid = any(latent.grid for latent in draft.term.scope)  # `as_regression` makes a column for each state
            if on_grid and not any(
                max(draft.term.shape, default=0) in slot.value.shape for slot in draft.slots.values()
            ):
                raise problem  # the statistics at each node serve better
            if not isinstance(draft.family, Normal | MultivariateNormal):
                raise problem
            own = replace(draft, term=replace(draft.term))
            if draft.basis or draft.matrix or on_grid:
                return as_bilinear(program, own, pool)
            return as_regression(own, pool)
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
                alike.setdefault(block_key(draft, pool), []).append(draft)
        try:
            blocks = [ClosedBlock(drafts, pool, priors) for drafts in alike.values()]
            require_one_role(blocks, pool, priors)
        except Unsuitable as problem:
            obstacles[next(site for site, names in uses.items() if problem.parameter in names)] = str(problem)
        else:
            return blocks, reasons


def _priors(program: Program, sites: list[Site]) -> Priors | None:
    return Priors(program, sites) if sites else None
