"""Decide which continuous latents are parameters with a prior, and which must be integrated out."""

from collections import Counter
from collections.abc import Mapping, Set
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints

from . import operations
from .graph import Node, Value, ancestors, inputs_of, leaves
from .program import Program
from .sites import Role, Site, base_constraint, support_of

_SELECTS = operations.VIEWS | operations.BROADCASTS | operations.COPIES
_SCALINGS = operations.PRODUCTS | {"mul", "div"}
_GAUSSIAN = torch.distributions.Normal, torch.distributions.MultivariateNormal
# With fewer rows than this, a dimension of that size may as well be one of components.
_FEW_ROWS = 12
# Under a fixed prior, so the modes of these are sound too.
PICKED, FRAILTY = "is Gaussian and picked by a data column", "is picked by a data column and has a fitted multiplier"

Products = list[tuple[frozenset[str], frozenset[str]]]  # the inputs of a factor, and of its fitted multiplier


def reasons_to_integrate(program: Program) -> dict[str, str]:
    """For each continuous latent that must not be maximised, why. The joint mode would send its variance to 0."""
    latents = {site.name: site for site in program.sites if site.role is Role.INTEGRATED}
    if not latents:
        return {}
    observed = [site for site in program.sites if site.role is Role.OBSERVED]
    plates = {plate.name for site in observed for plate in site.plates if plate.name}
    plates |= {name for site in observed for name, _ in site.loops}
    rows = {max(site.shape[: max(len(site.shape) - site.event_rank, 1)]) for site in observed if site.shape}
    turns = Counter(site.statement for site in program.sites)
    looped = {turns[site.statement] for site in observed if not site.plates}
    parents = {name: inputs_of(*program.arguments(site).values()) & latents.keys() for name, site in latents.items()}
    chained = _chained(latents, parents)
    scales = set(program.parameters) | {name for name, site in latents.items() if not _is_real(site)}
    picked, tabled, multiplied, products = _uses(program, observed, rows, scales)

    reasons = {}
    for name, site in latents.items():
        shared = [plate for plate in [*(p.name for p in site.plates), *(n for n, _ in site.loops)] if plate in plates]
        spreads = [value for key, value in program.arguments(site).items() if key.split(".")[-1] != "loc"]
        if shared:
            reasons[name] = f"shares the plate {shared[0]!r} with an observation"
        elif site.in_markov or name in chained:
            reasons[name] = "is part of a chain"
        elif fitted := sorted(inputs_of(*spreads)):
            reasons[name] = f"has a prior whose spread depends on {fitted[0]!r}"
        elif name in picked and isinstance(site.distribution, _GAUSSIAN):
            reasons[name] = PICKED
        elif name in multiplied and _is_real(site):
            reasons[name] = f"is multiplied by {multiplied[name]!r}, which is itself fitted"
        elif name not in tabled and any(size in rows and size >= _FEW_ROWS for size in site.shape):
            reasons[name] = "has a value for each row"
        elif (count := turns[site.statement]) >= _FEW_ROWS and count in looped:
            reasons[name] = "has a value for each turn of a loop over the rows"
    return _frailties(latents, picked, products, reasons.keys()) | reasons


def advice_on_modes(program: Program) -> str:
    """A sentence to end a refusal with, if some integrated latents could be maximised instead."""
    picked = {name: "mode" for name, reason in program.reasons.items() if reason in (PICKED, FRAILTY)}
    names = " and ".join(map(repr, picked))
    return f" Or, if {names} holds parameters with a prior and not random effects, pass roles={picked}." * bool(picked)


def _frailties(
    latents: Mapping[str, Site], picked: Mapping[str, list[Tensor]], products: Products, integrated: Set[str]
) -> dict[str, str]:
    """The positive effects of groups. An item's slope is none: its multiplier, an ability, is a latent too."""
    effects = picked.keys() & latents.keys()
    columns = [column for name in effects for column in picked[name]]
    if not all(torch.equal(column, columns[0]) for column in columns[1:]):  # as for the two players of a game
        return {}
    scaled = {name for own, other in products if other.isdisjoint(effects | integrated) for name in own & effects}
    return {name: FRAILTY for name, site in latents.items() if name in scaled and _is_positive(site)}


def _chained(latents: Mapping[str, Site], parents: Mapping[str, Set[str]]) -> set[str]:
    """The latents in lines of three or more of one kind. A parameter that most steps use is not a step."""
    children = Counter(parent for some in parents.values() for parent in some)
    statements = Counter(site.statement for site in latents.values())

    def kind(name: str) -> tuple:
        return latents[name].value.shape, _is_real(latents[name])

    def is_step(name: str) -> bool:
        return statements[latents[name].statement] > 1 or children[name] <= max(2, len(latents) // 4)

    before = {name: [own for own in some if is_step(own) and kind(own) == kind(name)] for name, some in parents.items()}
    return {own for name in latents for one in before[name] for other in before[one] for own in (name, one, other)}


def _is_real(site: Site) -> bool:
    return base_constraint(support_of(site.distribution)) is constraints.real


def _is_positive(site: Site) -> bool:
    return base_constraint(support_of(site.distribution)) in (constraints.positive, constraints.nonnegative)


class _Uses(NamedTuple):
    picked: dict[str, list[Tensor]]  # indexed by data columns, with those
    tabled: set[str]  # indexed by a discrete latent
    multiplied: dict[str, str]  # by a fitted scale, with its name
    products: Products


def _uses(program: Program, observed: list[Site], rows: set[int], scales: set[str]) -> _Uses:
    """What the observations' arguments do with the inputs."""
    picked, tabled, multiplied, products = _Uses({}, set(), {}, [])
    discrete = {site.name for site in program.sites if site.role is Role.SUMMED}
    for node in ancestors(value for site in observed for value in program.arguments(site).values()):
        if node.name in ("getitem", "index_select", "gather"):
            indices = [item for item in leaves(node.args[1:]) if isinstance(item, Tensor)]
            if any(size in rows and len(index.unique()) < index.numel() for index in indices for size in index.shape):
                for name in inputs_of(node.args[0]):
                    picked.setdefault(name, []).extend(indices)
            if inputs_of(*leaves(node.args[1:])) & discrete:
                tabled |= inputs_of(node.args[0])
        elif node.name in _SCALINGS and len(factors := node.operands()[:2]) == 2:
            for latent, other in [factors] + [factors[::-1]] * (node.name != "div"):
                fitted = inputs_of(other) - discrete
                products += [(inputs_of(latent), fitted)] * bool(fitted)
                if isinstance(latent, Node) and fitted and (fitted <= scales or _is_log_scale(other, discrete)):
                    multiplied[_origin(latent, discrete).name] = min(fitted)
    return _Uses(picked, tabled, multiplied, products)


def _is_log_scale(value: Value, discrete: set[str]) -> bool:
    node = _origin(value, discrete) if isinstance(value, Node) else None
    return node is not None and node.name in ("exp", "softplus") and node.args[0].shape in ((), (1,))


def _origin(node: Node, discrete: set[str]) -> Node:
    """The node that this one is proportional to, through selections, sums and products with data."""
    while node.name in _SELECTS | _SCALINGS | {"sum", "cumsum"}:
        fitted = [item for item in node.operands() if isinstance(item, Node) and item.inputs - discrete]
        if len(fitted) != 1:
            break
        node = fitted[0]
    return node
