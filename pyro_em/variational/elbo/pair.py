"""Run a guide and its model under every listed state of the discrete latents, and collect their terms."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyro
import torch
from torch import Tensor

from ...errors import IntractableError
from ...program import Call, Parameter, Plate, Reading, Role, Site, default_dtype, inputs_of
from ...program.casting import Casting
from ...program.drawing import Drawn, Pick, SafeLogs, value_shape
from ...program.mapping import mapped
from ...program.modules import module_mode
from . import picks
from .batches import Batch
from .grid import Factor, Grid
from .layout import Layout
from .scoring import Scorer, Wanted
from .terms import Terms


@dataclass(frozen=True)
class Proposal:
    """A guide, as a pair needs it. With no `call`, every latent is summed out or given."""

    call: Callable[[Batch, bool], Call] | None = None  # on a batch; if True, in the plates that Pyro needs
    names: tuple[str, ...] = ()  # the model's sites that it draws, in its own order
    parameters: Mapping[str, Parameter] = field(default_factory=dict)  # those that the model lacks
    owner: Any = None  # the user's callable; None for the automatic guide
    inputs: Any = None  # what the automatic guide has read from the data
    auxiliary: Mapping[str, Site] = field(default_factory=dict)  # its sites that the model lacks, on all the rows


@dataclass(frozen=True)
class Way:
    """How one evaluation draws the guide's latents, and what it works out."""

    wanted: Wanted = Wanted.BOUND
    pick: Pick = picks.draw
    adjust: Callable[[Site, Mapping[Site, Tensor]], None] | None = None  # changes q, given the listed states so far
    given: Mapping[str, Tensor] = field(default_factory=dict)  # values of latents that no guide draws


class Pair:
    """A model and a guide on one data set.

    A latent with the role of a parameter takes its value from the parameters, unless it is in `spread`.
    """

    def __init__(
        self,
        layout: Layout,
        proposal: Proposal,
        dtype: torch.dtype = torch.float64,
        spread: frozenset[str] = frozenset(),
    ) -> None:
        self.layout, self.program, self.proposal = layout, layout.program, proposal
        self.dtype, self.spread = dtype, spread
        self.grid = Grid(layout, proposal.names)
        self.parameters = {**self.program.parameters, **proposal.parameters}
        self.owners = [owner for owner in (self.program.call.model, proposal.owner) if owner is not None]
        self.whole = Batch(None, self.program.call)

    @cached_property
    def sampled(self) -> list[str]:
        """The latents that the guide draws at random."""
        latents = {site.name for site in self.layout.latents if site not in self.grid.latents} | self.spread
        return [name for name in self.proposal.names if name in latents]

    @property
    def initial(self) -> dict[str, Tensor]:
        """The initial value of every parameter."""
        return {name: item.value for name, item in self.parameters.items()}

    @contextmanager
    def trial(self) -> Iterator[list[torch.nn.Module]]:
        """For runs that must leave no trace in the generator or in a module. Yields the modules that they call."""
        with torch.no_grad(), torch.random.fork_rng(devices=[]), module_mode(False, *self.owners) as met:
            yield met

    def modules(self, values: Mapping[str, Tensor], batch: Batch | None = None) -> list[torch.nn.Module]:
        """The modules that the pair calls."""
        with self.trial() as met:
            self.evaluate(values, batch)
        return met

    @property
    def pools_rows(self) -> bool:
        """Whether the guide has a site of its own, outside the rows, that its draws for the rows may come from."""
        with torch.no_grad():
            sites = self.run_guide({}, self.whole, Way(), {}, {})
        extra = [site for name, site in sites.items() if (name, False) not in self.layout.sites]
        plate = self.program.row_plate
        return plate is not None and bool(self.sampled) and any(plate not in self.axes_of(s) for s in extra)

    def require_groups_apart(self, batch: Batch) -> None:
        """Refuse a guide whose density is not a product over the groups that are to be weighted."""
        if (groups := self.layout.groups) is None:
            return
        with self.trial():
            sites = self.run_guide({}, batch, Way(), {}, {})
        for name, site in sites.items():
            if name.removesuffix("_unconstrained") not in self.spread and groups.of(site, self.axes_of(site)) is None:
                raise ValueError(
                    f"the guide draws site {name!r} for all the groups together, so `weights` cannot count each alone. "
                    "Draw it in a plate over the groups, or leave `guide` out."
                )

    def axes_of(self, site: Site) -> dict[Plate, int]:
        """The model's plates that a site of either is in, each with its dimension in the site's shape."""
        if (whole := self.proposal.auxiliary.get(site.name)) is None:
            return self.layout.axes_of(site)
        # On a batch, neither size nor dimension tells the rows from a plate of components.
        return {plate: whole.axis(plate) for plate in whole.plates if plate in self.layout.plates}

    def evaluate(self, values: Mapping[str, Tensor], batch: Batch | None = None, way: Way | None = None) -> Terms:
        """The terms at these values of the parameters, from one draw of the guide's unlisted latents."""
        batch, way, grid = batch or self.whole, way or Way(), self.grid
        shared: dict[str, Tensor] = {}

        def under_guide(states: dict[str, Tensor]) -> dict[Any, Tensor]:
            drawn = self.run_guide(values, batch, way, states, shared)
            latents = {**way.given, **states, **{name: site.value for name, site in drawn.items()}}

            def under_model(rest: dict[str, Tensor]) -> dict[Any, Tensor]:
                run = self.run_model(values, batch, latents | rest)
                with run.mode:
                    return dict(Scorer(self, batch, way.wanted, drawn).terms(run.sites))

            return mapped(under_model, grid.states(guided=False))

        with default_dtype(self.dtype), pyro.validation_enabled(False):
            flat = mapped(under_guide, grid.states(guided=True))
        factors: dict[str, dict[str, Factor]] = {}
        for (kind, name, plates, unit), found in flat.items():
            factors.setdefault(kind, {})[name] = Factor(found.reshape(grid.shape + found.shape[2:]), plates, unit)
        return Terms(grid, factors)

    def run_guide(
        self,
        values: Mapping[str, Tensor],
        batch: Batch,
        way: Way,
        states: Mapping[str, Tensor],
        shared: dict[str, Tensor],
    ) -> dict[str, Site]:
        """The guide's sites by the model's names, with the listed latents in the given states.

        `shared` keeps the draws that all rows share, so that they are the same under every state.
        """
        if self.proposal.call is None:
            return {}
        listed = {site.name: site for site in self.grid.guided}
        before: dict[Site, Tensor] = {}

        def pick(site: Site) -> Tensor:
            name = self.layout.model_name(site.name)
            if self._is_held(name):
                return values.get(name, self.parameters[name].value)
            if way.adjust is not None:
                way.adjust(site, before)
            if name in states:
                before[listed[name]] = states[name]
                return states[name].expand(value_shape(site)).contiguous()
            if before or self.layout.plate in self.axes_of(site):
                return way.pick(site)
            return shared[name] if name in shared else shared.setdefault(name, way.pick(site))

        reading = Reading(self.parameters, values, gappy=frozenset())
        run = Drawn(self.proposal.call(batch, False), reading, self._mode(values), {}, pick)
        self._require_known(run.parameters)
        return {self.layout.model_name(site.name): site for site in run.sites if not self._is_idle(site.name)}

    def run_model(
        self, values: Mapping[str, Tensor], batch: Batch, latents: Mapping[str, Tensor], pick: Pick | None = None
    ) -> Drawn:
        """The model with its latents at given values. With `pick`, the other latents and the data are drawn by it."""
        reading = replace(self.program.reading, values=values, modes=self.program.reading.modes - self.spread)
        run = Drawn(batch.call, reading, self._mode(values), latents, pick or _refuse, redraw=pick is not None)
        self._require_known(run.parameters)
        return run

    @cached_property
    def has_closed_form(self) -> frozenset[str]:
        """The latents whose KL may be taken in closed form: those that the guide draws after their prior's parents."""
        order = {name: position for position, name in enumerate(self.proposal.names)}
        latents = {site.name for site in self.layout.latents} | self.spread
        found = set()
        for name in self.sampled if latents.isdisjoint(self.program.tape.escaped) else ():
            parents = inputs_of(*self.program.arguments(self.layout.sites[name, False]).values()) & latents
            if all(order.get(parent, len(order)) < order[name] for parent in parents):
                found.add(name)
        return frozenset(found)

    def _is_held(self, name: str) -> bool:
        return name in self.program.reading.modes and name not in self.spread

    def _is_idle(self, name: str) -> bool:
        """Whether a guide's site is for something that is not a latent here: a parameter, or missing data."""
        known = self.layout.sites.get((self.layout.model_name(name), False))
        missing = known is not None and known.split and known.role is Role.OBSERVED
        return missing or self._is_held(name.removesuffix("_unconstrained"))

    def _mode(self, values: Mapping[str, Tensor]) -> Casting:
        mode = (SafeLogs if self.program.summed else Casting)(self.dtype)
        # A module may be registered by only one of the pair, or by both under different names.
        mode.substitutes = {id(leaf): values[name] for name, leaf in self._module_weights() if name in values}
        return mode

    def _module_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, item in self.parameters.items():
            if isinstance(item.leaf, torch.nn.Parameter) and item.constraint is torch.distributions.constraints.real:
                yield name, item.leaf

    def _require_known(self, parameters: Mapping[str, Parameter]) -> None:
        if unknown := sorted(parameters.keys() - self.parameters.keys()):
            raise ValueError(
                f"parameter {unknown[0]!r} is declared on some runs and not on others, so it cannot be fitted. "
                "Declare every parameter before the first branch."
            )


def _refuse(site: Site) -> Tensor:
    raise IntractableError(
        f"site {site.name!r} is a latent of the model that the guide does not draw on this run. "
        "Pass a `guide` that draws it whenever the model does."
    )
