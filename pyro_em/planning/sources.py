"""Where the forms of numerically fitted terms come from: the recorded graph, or the model itself."""

import itertools
import math
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor
from torch.distributions import constraints

from ..errors import IntractableError
from ..families import MATRICES, Form, Linear, Quadratic, maps
from ..families.forms import IMPOSSIBLE
from ..posteriors import Cells, Term
from ..posteriors.affine import Affine
from ..posteriors.schedule import MOST_ENTRIES
from ..program import Node, Plate, Program, Replay, Role, Site, ancestors, broadcast_shape
from ..program.sites import base_constraint, support_of
from .basis import on_basis
from .drafts import Draft, Slot, bare_term, padded
from .entries import Pool
from .floors import floor_factor, sample_of, spread_and_floor
from .packing import Packing
from .priors import log_prior_of

Params = Mapping[str, Tensor]  # with a first dimension of starts
MOST_RUNS = 1024  # of a model that cannot be replayed, in one E-step


class Source(Protocol):
    """Gives forms, and for each start how near they are to a collapse, where 1 is the floor."""

    terms: list[Term]

    def forms(self, params: Params) -> tuple[dict[Cells, Form], Tensor | None]: ...


def _largest(values: Tensor, term: Term) -> Tensor:
    """For each start. A grid's outer nodes are left out: they may be as sharp as they like, and weigh nothing."""
    values = values.detach()
    for axis, latent in enumerate(term.scope, 1):
        if latent.grid and values.shape[axis] > 1:
            values = values.index_select(axis, (latent.grid.noise.norm(dim=1) <= 1).nonzero()[:, 0])
    return values.reshape(len(values), -1).amax(1)


def _initial(program: Program) -> Params:
    return {name: item.value[None] for name, item in program.parameters.items()}


class Arguments:
    """A family's arguments, replayed. If they are the same in every row, the M-step needs the statistics alone."""

    def __init__(self, program: Program, draft: Draft) -> None:
        self.program, self.draft, self.terms = program, draft, [draft.term]
        values = [slot.value for slot in draft.slots.values()]
        values = [value if isinstance(value, Node) else value.nan_to_num(1.0, math.inf, -math.inf) for value in values]
        self.replay = Replay(values)
        term, family = draft.term, draft.family
        lead = 1 + len(term.scope) + len(term.shape)
        initial = self._tables(_initial(program))
        shape = broadcast_shape(*(table.shape[1:lead] for table in initial.values()))
        self.cells = term.cells = Cells(shape, draft.width, family.quadratic)
        term.cell = None
        if family.has_floor and term.columns is not None:
            sample, weights, items = sample_of(term, term.columns, shape, draft.plate, draft.row_weights)
            spread, floor = spread_and_floor(sample, weights, bool(draft.matrix))
            floor = floor.clamp(max=1e-6 * spread).view(*items, -1) * floor_factor(term)
            if family.quadratic:  # from below the floor, hardly any Newton step is allowed
                start = initial["tril"].diagonal(0, -2, -1) if "tril" in initial else initial["scale"]
                least = start.where(start > 0, math.inf).min()
                floor = torch.where(floor > least, 1e-3 * least, floor)
            self.cells.floor = floor
        scale = list(draft.slots.values())[-1].value
        self.can_collapse = not family.has_floor or (
            isinstance(scale, Node) and not scale.inputs.isdisjoint(program.free)
        )

    def _tables(self, params: Params) -> dict[str, Tensor]:
        values = self.program.over_states(self.draft.site, self.replay, params)
        return {
            name: self._table(slot, value) for (name, slot), value in zip(self.draft.slots.items(), values, strict=True)
        }

    def _table(self, slot: Slot, value: Tensor) -> Tensor:
        term = self.draft.term
        table = maps.forward(slot.chain, padded(value.double(), 1 + len(term.scope), len(term.shape), slot.event_shape))
        return MATRICES[slot.matrix][0](table) if slot.matrix else table

    def _sharpness(self, tables: Mapping[str, Tensor], form: Form) -> Tensor | None:
        found = self.draft.family.sharpness(tables, form, self.cells.floor) if self.can_collapse else None
        return None if found is None else _largest(found, self.draft.term)

    def forms(self, params: Params) -> tuple[dict[Cells, Form], Tensor | None]:
        tables = self._tables(params)
        form = self.draft.family.form(tables)
        return {self.cells: form}, self._sharpness(tables, form)


class Slopes(Arguments):
    """The same for a site with Gaussian latents. T(x) is those latents, and then its value."""

    def __init__(self, program: Program, draft: Draft) -> None:
        assert isinstance(draft.term, Affine)
        (slopes,), lead = draft.term.slopes, (1,) * (draft.term.slopes[0].dim() - 2)
        unit = torch.eye(slopes.shape[-1], dtype=torch.float64).expand(*lead, -1, -1)
        draft.term.covariates, draft.term.slopes = torch.zeros_like(unit[..., 0]), (unit, slopes)
        self._location, self._scale = (Replay([slot.value]) for slot in draft.slots.values())
        super().__init__(program, draft)
        if self.cells.size * self.cells.width**2 > MOST_ENTRIES:
            raise IntractableError(
                f"site {draft.site.name!r} depends on {slopes.shape[-1]} Gaussian values at each of {self.cells.size} "
                'entries, which is too many. Put the latent in a plate, index it by a column, or use inference="vae".'
            )
        if not draft.term.is_prior:
            packing, initial = Packing(program.free), _initial(program)
            moved = {**initial, **packing.unpack(packing.pack(initial, 1) + 0.01)}
            here, there = (self._tables(params)["slopes"][0] for params in (initial, moved))
            draft.term.known_slopes = torch.where(here == there, -here, 0)

    def _tables(self, params: Params) -> dict[str, Tensor]:
        (_, loc), (name, slot) = self.draft.slots.items()
        both = on_basis(self.draft, self.program, self._location, loc.event_shape, params)
        (scale,) = self.program.over_states(self.draft.site, self._scale, params)
        offset = both[..., 0] if loc.event_shape else both[..., 0, 0]
        return {"loc": offset, name: self._table(slot, scale), "slopes": both[..., 1:]}

    def forms(self, params: Params) -> tuple[dict[Cells, Form], Tensor | None]:
        tables = self._tables(params)
        form = self.draft.family.form(tables)
        assert isinstance(form, Quadratic)
        slopes = -form.root @ tables["slopes"]
        root = torch.cat([slopes, form.root.expand(*slopes.shape[:-1], -1)], -1)
        return {self.cells: form._replace(root=root)}, self._sharpness(tables, form)


class Traced(Arguments):
    """A site with the tables and statistics of a closed form, whose parameters' constraints or priors rule that out."""

    def __init__(self, program: Program, draft: Draft, pool: Pool) -> None:
        self._pool = pool
        super().__init__(program, draft)
        floor = self.cells.floor
        assert floor is not None
        self.cells.floor = torch.nn.functional.pad(floor, (draft.width - floor.shape[-1], 0))  # covariates have none

    def _tables(self, params: Params) -> dict[str, Tensor]:
        tables = {name: self._pool.values(entries.ids, params) for name, entries in self.draft.entries.items()}
        return tables | {"tril": MATRICES[self.draft.matrix][0](tables["tril"])} if "tril" in tables else tables


def _density_term(site: Site, scope: tuple[Site, ...], shape: tuple[int, ...]) -> Term:
    """A term whose form is its own log-density, so that its statistics are the posterior weights."""
    term = bare_term(site, scope)
    term.cells, term.columns = Cells(shape, 1), torch.ones((1,) * (len(shape) + 1), dtype=torch.float64)
    return term


def _peak(program: Program, site: Site, term: Term, plate: Plate | None) -> float:
    """The log-density of a spike as narrow as the floor; infinite where a high density need not be a collapse."""
    value = program.value(site.value)
    real = base_constraint(support_of(site.distribution)) is constraints.real
    if not real or isinstance(value, Node) or not value.numel() or isinstance(site.scale, Tensor) or site.scale != 1:
        return math.inf
    event = value.shape[value.dim() - len(site.distribution.event_shape) :]
    columns = site.value.double().expand((*site.shape, *event)).reshape(*[1] * len(term.scope), *site.shape, -1)
    sample = sample_of(term, columns, (*[1] * len(term.scope), *site.shape), plate, None)
    spread, floor = spread_and_floor(*sample[:2], joint=False)
    return -float(floor.clamp(max=1e-6 * spread).log().sum(-1).max())


class Density:
    """Any distribution, by replaying its own `log_prob`."""

    def __init__(self, program: Program, site: Site, outer: Tensor | float, plate: Plate | None) -> None:
        self.program, self.site, self.lead = program, site, 1 + len(program.scope(site))
        log_prob = program.recorded(lambda: site.weighted_log_prob() / outer)
        gammas = [node for node in ancestors([log_prob]) if node.name == "lgamma"]
        self.replay = Replay([log_prob, *(node for node in gammas if not node.inputs.isdisjoint(program.free))])
        term = _density_term(site, program.scope(site), self._log_density(_initial(program)).shape[1:])
        self.terms, self.peak = [term], _peak(program, site, term, plate)

    def _log_density(self, params: Params) -> Tensor:
        value, *gammas = self.program.over_states(self.site, self.replay, params)
        value = padded(value.double(), self.lead, len(self.site.shape))
        # As a shape parameter heads for infinity, huge lgamma terms cancel, and their rounding would pass for a gain.
        # Taking off a bound on that rounding stops it near 1e6, and is otherwise too small to see.
        for gamma in gammas:
            terms = gamma.nan_to_num(0, 0, 0).reshape(len(gamma), -1)
            largest = terms.amax(1).maximum(-terms.amin(1))  # the second derivative of `abs` imports torch's compiler
            value = value - 1e-15 * largest.view(-1, *[1] * (value.dim() - 1))
        return value.clamp(min=IMPOSSIBLE)

    def forms(self, params: Params) -> tuple[dict[Cells, Form], Tensor | None]:
        assert self.terms[0].cells is not None
        log_density = self._log_density(params)
        top = _largest(log_density, self.terms[0]) if self.peak < math.inf else None
        return {self.terms[0].cells: Linear(log_density[..., None])}, None if top is None else (top - self.peak).exp()


class Reruns:
    """The last resort, for control flow that no graph shows: the model itself, run once for each combination of states.

    A site is taken to depend on every earlier latent whose plates it is in. Latents that no site shares, as in
    different turns of a sequential plate, take their states together.
    """

    def __init__(
        self, program: Program, outers: Mapping[Site, Tensor | float], plates: Mapping[Site, Plate | None]
    ) -> None:
        self.program, self.sites, self.outers = program, list(outers), outers
        self.units = {site: unit for unit in program.units for site in unit.sites}
        self.depths = {latent: len(self._scope(latent, plated=False)) - 1 for latent in program.summed}
        self.sizes = [1] * (max(self.depths.values(), default=-1) + 1)
        for latent, depth in self.depths.items():
            self.sizes[depth] = max(self.sizes[depth], int(latent.num_states))
        if math.prod(self.sizes) > MOST_RUNS:
            raise IntractableError(
                f"the model cannot be replayed, and running it for each state of {program.summed[-1].name!r} and the "
                f"latents before it takes {math.prod(map(float, self.sizes)):.3g} runs a step, not up to {MOST_RUNS}. "
                'Use `torch.where` and tensor indexing in place of Python branches and lists, or inference="vae".'
            )
        self.terms = []
        for site in self.sites:
            scope = self._scope(site, plated=True)
            self.terms.append(_density_term(site, scope, (*(int(latent.num_states) for latent in scope), *site.shape)))
        self.peaks = [
            _peak(program, site, term, plates[site]) for site, term in zip(self.sites, self.terms, strict=True)
        ]

    def _scope(self, site: Site, plated: bool) -> tuple[Site, ...]:
        earlier = self.program.sites[: self.program.sites.index(site) + 1]
        return tuple(
            latent
            for latent in earlier
            if latent.role is Role.SUMMED and site.loops[: len(latent.loops)] == latent.loops
            if not plated or (set(latent.plates) <= set(site.plates) and self.units[latent] is self.units[site])
        )

    def _run(self, params: Params, states: tuple[int, ...]) -> tuple[list[Tensor], Tensor]:
        latents = {
            site.name: site.spread(site.states)[min(states[depth], len(site.states) - 1)]
            for site, depth in self.depths.items()
        }
        run = self.program.run(params, latents)
        theirs, ours = ([site.name for site in sites] for sites in (run.sites, self.program.sites))
        if differing := sorted({*theirs} ^ {*ours} | run.parameters.keys() ^ self.program.parameters.keys()):
            raise IntractableError(
                f"{differing[0]!r} exists in some branches of the model and not in others. Declare it in all of them, "
                'with `poutine.mask` to turn a site off, or use inference="vae".'
            )
        twin = dict(zip(self.program.sites, run.sites, strict=True))
        with run.mode:
            densities = [(twin[site].weighted_log_prob() / self.outers[site]).expand(site.shape) for site in self.sites]
            priors = [log_prior_of(twin[site]).expand(site.shape).sum() for site in self.program.priors]
        return densities, sum(priors, torch.zeros((), dtype=torch.float64))

    def _starts(self, params: Params) -> list[Params]:
        return [
            {name: value[start] for name, value in params.items()}
            for start in range(max(map(len, params.values()), default=1))
        ]

    def log_prior(self, params: Params) -> Tensor:
        """As `Priors`."""
        return torch.stack([self._run(own, (0,) * len(self.sizes))[1] for own in self._starts(params)])

    def forms(self, params: Params) -> tuple[dict[Cells, Form], Tensor | None]:
        grid = list(itertools.product(*map(range, self.sizes)))
        runs = [self._run(own, states)[0] for own in self._starts(params) for states in grid]
        forms: dict[Cells, Form] = {}
        excess = [torch.full((len(runs) // len(grid),), -math.inf, dtype=torch.float64)]
        for term, densities, peak in zip(self.terms, zip(*runs, strict=True), self.peaks, strict=True):
            assert term.cells is not None
            own = {self.depths[latent]: slice(int(latent.num_states)) for latent in term.scope}
            stacked = torch.stack(densities).double().view(-1, *self.sizes, *term.shape)
            log_density = stacked[(slice(None), *(own.get(depth, 0) for depth in range(len(self.sizes))))].clamp(
                min=IMPOSSIBLE
            )
            forms[term.cells] = Linear(log_density[..., None])
            excess.append(_largest(log_density, term) - peak)
        return forms, torch.stack(excess).amax(0).exp()
