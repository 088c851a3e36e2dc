"""Refuse, before any work, the models that have no exact E-step here."""

import math

from ..errors import DataError, IntractableError
from ..posteriors.schedule import require_room
from ..program import MOST_STATES, Node, Program, Role, Site, Unit, ancestors, operations
from ..program.hidden import hides_chain
from ..program.sites import JOINT_NORMALS
from ..program.statements import peel
from ..program.validation import first_row


def require_fittable(program: Program) -> None:
    """Raise unless there is data, and every parameter that matters to it has a slope to climb."""
    sites = [site for unit in program.units for site in unit.sites]
    if not any(site.role is Role.OBSERVED or site.label is not None for site in sites):
        raise ValueError("the model has no observed site, so there is nothing to fit: pass the data as `obs=`")
    if program.tape.escaped:
        return
    smooth: dict[Node, frozenset[str]] = {}
    values = [
        value
        for site in sites
        for value in (*program.arguments(site).values(), program.value(site.value), program.value(site.scale))
    ]
    nodes = ancestors(values)
    if not any(node.name in operations.STEPS for node in nodes):
        return
    for node in nodes:
        through = [] if node.name in operations.STEPS else [item for item in node.operands() if isinstance(item, Node)]
        smooth[node] = node.inputs if node.op is None else frozenset().union(*map(smooth.__getitem__, through))
    reached = frozenset().union(*(smooth[value] for value in values if isinstance(value, Node)))
    for site in sites:
        if stuck := sorted(program.inputs(site) & program.free.keys() - reached):
            raise IntractableError(
                f"{stuck[0]!r} reaches site {site.name!r} only through a comparison or a rounding, so the likelihood "
                "is a staircase in it and no step can climb that. Make it a Categorical over the possible places, "
                "smooth the step with a sigmoid, or hold it with `fixed=`."
            )


def require_listable(program: Program) -> None:
    """Raise `IntractableError`, naming the site and the way out, if a discrete latent has too many states."""
    for site in program.sites:
        if site.role is Role.SUMMED and site.num_states > MOST_STATES:
            count = (
                "no finite list of" if math.isinf(site.num_states) else f"{float(min(site.num_states, 10**300)):.3g}"
            )
            raise IntractableError(
                f"site {site.name!r} has {count} states in each row, and exact EM sums over at most {MOST_STATES}. "
                'Use inference="vae", or put entries that are independent in a plate of their own.'
            )
    if program.tape.random:
        raise IntractableError(
            f"the model applies `{program.tape.random}` on the way to site {program.sites[-1].name!r}, so its "
            'likelihood is random. Put the module in `.eval()` mode, or use inference="vae".'
        )


def require_tractable(program: Program) -> None:
    """Raise unless each site depends only on the latents of its own row."""
    for site in program.priors:
        _require_nested(program, Unit((), None), site)
    for unit in program.units:
        for site in unit.sites:
            if not unit.timeline:
                _require_nested(program, unit, site)
            if not isinstance(site.distribution, JOINT_NORMALS):
                require_whole_values(program, site)


def all_nested(program: Program, unit: Unit) -> bool:
    """Whether each entry of each site has one place in each of its latents."""
    return bool(unit.timeline) or not any(_outside(program, unit, site) for site in unit.sites)


def _outside(program: Program, unit: Unit, site: Site) -> list[Site]:
    return [
        latent
        for latent in (*program.scope(site), *program.integrals(site))
        if site.role is Role.MODE or not (latent.whole or unit.row_of or set(latent.plates) <= set(site.plates))
        if latent.role is Role.SUMMED or (site, latent) not in unit.picks
    ]


def _require_nested(program: Program, unit: Unit, site: Site) -> None:
    for latent in _outside(program, unit, site):
        raise IntractableError(
            f"site {site.name!r} depends on the latent {latent.name!r} from outside that latent's plates, and not by "
            "one column of groups alone, so the latent cannot be summed out row by row. Crossed effects are solved "
            'only if all are Gaussian and linear. Use inference="vae".'
        )
    if len(scope := program.scope(site)) > 1:
        require_room(scope, math.prod(latent.num_states for latent in scope) * math.prod(site.shape))


def require_whole_values(program: Program, site: Site) -> None:
    """Raise if a row lacks only some coordinates of a vector distribution."""
    event_dim = len(site.distribution.event_shape)
    if hides_chain(site) and hasattr(site.distribution, "observation_dist"):
        event_dim = len(peel(site.distribution.observation_dist, None, 0)[0].event_shape)
    if site.present is None or not event_dim:
        return
    entries = site.present.flatten(-event_dim)
    partial = entries.any(-1) & ~entries.all(-1)
    partial = partial.any(-1) if event_dim < len(site.distribution.event_shape) else partial
    if partial.any():
        partial = partial if site.mask is None else partial & site.mask
        if partial.any():
            raise DataError(
                site.name,
                f"{first_row(program, site, partial)} lacks some coordinates of a {type(site.distribution).__name__}, "
                "and only whole values of it can be summed out. Drop those rows, or use independent coordinates "
                "such as `Normal(...).to_event(1)`.",
            )
