"""Refuse bad data before any work is done on it, naming the site and the first bad row."""

import math
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..errors import DataError
from .casting import map_operands
from .graph import Node, Value, ancestors, inputs_of
from .program import Program
from .scope import uncollected
from .sites import Role, Site, base_constraint, support_of


@uncollected()
def validate(program: Program) -> frozenset[str]:
    """Raise `ValueError` for data or initial values that the model cannot take. Return the sites with bad padding."""
    for parameter in program.parameters.values():
        if parameter.value.isnan().any() or not _within(parameter.constraint, parameter.value):
            raise ValueError(
                f"parameter {parameter.name!r} starts outside its constraint, {parameter.constraint}, or at NaN. "
                "Change its initial value; if that is computed from data with gaps, use `nanmean` or the like."
            )
    observed = [site for site in program.sites if site.role is Role.OBSERVED or site.label is not None]
    padded = frozenset(site.name for site in _in_doubt(observed) if _has_bad_padding(program, site))
    # A prior may be computed from the data, and plays no part in scoring.
    scored = [] if padded else [site for site in program.sites if site.role is not Role.MODE]
    if _faulty_constants(program, [value for site in scored for value in program.arguments(site).values()]):
        for site in scored:
            _check_covariates(program, site)
    return padded


def _in_doubt(observed: list[Site]) -> list[Site]:
    """The sites, less those of a loop whose values, taken together, all lie in one fixed support."""
    alike: dict[tuple, list[Site]] = {}
    for site in observed:
        support = base_constraint(support_of(site.distribution))
        bounds = tuple(vars(support).values())
        if site.label is None and all(type(bound) in (int, float) for bound in bounds):
            alike.setdefault((type(support), bounds, site.value.shape, site.value.dtype), []).append(site)
    sound: set[Site] = set()
    for sites in (sites for sites in alike.values() if len(sites) > 1):
        values = torch.stack([site.value for site in sites]).double()
        if values.sum().isfinite() and base_constraint(support_of(sites[0].distribution)).check(values).all():
            sound.update(sites)
    return [site for site in observed if site not in sound]


def _within(constraint: Any, value: Tensor) -> bool:
    if constraint is constraints.real or constraint.check(value).all():
        return True
    inner = base_constraint(constraint)  # an estimate may lie on an open bound
    return (
        hasattr(inner, "lower_bound") and not hasattr(inner, "upper_bound") and bool((value >= inner.lower_bound).all())
    )


def first_row(program: Program, site: Site, bad: Tensor) -> str:
    """Words for the first place where `bad`, which broadcasts to the site's shape, holds."""
    if not site.shape:
        return "its only row"
    plate = program.row_plate
    axis = site.axis(plate) if plate in site.plates else 0
    return f"row {int(bad.expand(site.shape).movedim(axis, 0).nonzero()[0, 0])}"


def _has_bad_padding(program: Program, site: Site) -> bool:
    """Whether the site has values outside its support under its mask. Anywhere else they are an error."""
    value = site.value if site.label is None else site.label
    support = support_of(site.distribution)
    inner = base_constraint(support)
    if not value.numel() or isinstance(program.value(value), Node):
        return False
    if inner is constraints.real and value.sum().isfinite():
        return False
    event_dim = len(site.distribution.event_shape)
    bad = value.isinf()
    bad = bad.flatten(-event_dim).any(-1) if event_dim else bad
    # Grey levels under a Bernoulli are the custom in VAEs, and their log-density is well defined.
    lenient = inner is constraints.boolean and (program.has_integrals or bool(program.reading.grids))
    bounds = [program.value(bound) for bound in vars(inner).values() if isinstance(bound, Tensor)]
    if not inputs_of(*bounds) and not (bounds and site.component is not None):  # else the support depends on the state
        bad = bad | ~(constraints.unit_interval if lenient else support).check(value.double())
    if site.seen is not None:
        bad = bad & site.seen
    if not bad.any():
        return False
    bad = bad.expand(site.shape)
    mask = program.value(site.mask)
    if isinstance(mask, Tensor):
        if not (bad & mask).any():
            return True
        bad = bad & mask
    found = value.expand(site.shape + value.shape[value.dim() - event_dim :])[bad][0]
    raise DataError(site.name, f"{first_row(program, site, bad)} holds {found.tolist()}, {_remedy(site, value, found)}")


def _remedy(site: Site, value: Tensor, found: Tensor) -> str:
    if found.isinf().any():
        return "which is not finite. Drop it, or mark it as missing with NaN."
    inner = base_constraint(support_of(site.distribution))
    text = f"which a {type(site.distribution).__name__} cannot give (its support is {shorten(str(inner), 80)})."
    top = 1 if inner is constraints.boolean else getattr(inner, "upper_bound", None)
    if inner.is_discrete and isinstance(top, int):
        seen = value if site.present is None else value[site.present.expand(value.shape)]
        if seen.min() >= 1 and seen.max() == top + 1:
            return f"{text} The codes seem to start at 1: subtract 1."
    return f"{text} Correct it, or mark it as missing with NaN."


def _faulty_constants(program: Program, arguments: list[Value]) -> list[Tensor]:
    """The constants behind some arguments that hold NaN, or an infinity from the data."""
    operands = [*(item for node in ancestors(arguments) for item in node.operands()), *arguments]
    constants = {id(item): item for item in operands if isinstance(item, Tensor) and item.is_floating_point()}
    faulty = [item for item in constants.values() if not math.isfinite(item.sum())]
    return [item for item in faulty if item.isnan().any() or program.argument_holding(item)]


def _check_covariates(program: Program, site: Site) -> None:
    """NaN may stand in a covariate only where the site is masked; there it is zeroed, to keep gradients finite."""
    arguments = list(program.arguments(site).values())
    if not (faulty := _faulty_constants(program, arguments)):
        return
    log_prob = program.recorded(site.log_prob)
    (result,) = program.over_states(site, [log_prob])
    bad = result.isnan() if any(item.isnan().any() for item in faulty) else ~result.isfinite()
    bad = bad.flatten(0, len(program.scope(site))).any(0)
    for mask in (program.value(site.mask), site.seen):
        bad = bad & mask if isinstance(mask, Tensor) else bad
    if bad.any():
        holder = program.argument_holding(faulty[0]) or program.argument_with_gaps() or "computed in the model"
        raise DataError(
            site.name,
            f"a covariate ({holder}) is NaN or infinite in {first_row(program, site, bad)}. "
            "Only observations may be missing: drop the row, fill the covariate in, or mask the site there.",
        )
    cleaned = {id(item): item.nan_to_num(0.0, torch.inf, -torch.inf) for item in faulty}
    for node in ancestors(arguments):
        node.args, node.kwargs = map_operands(lambda item: cleaned.get(id(item), item), node.args, node.kwargs)
