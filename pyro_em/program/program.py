"""A model, read once: its sites, its parameters and the dataflow between them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import _bound_partial
from torch import Tensor

from .casting import Casting, Uncast
from .graph import Replay, Value, connected, inputs_of, leaves
from .holdings import holdings
from .run import Call, Reading, Run
from .sites import MOST_STATES, Parameter, Plate, Role, Site
from .tape import Tape
from .timeline import Timeline


@dataclass(frozen=True, eq=False)
class Unit:
    """Sites that are scored together: a row for each place in `plate`, or one row in all."""

    sites: tuple[Site, ...]
    plate: Plate | None
    timeline: Timeline | None = None  # if the sites are its strands; each of its series is then a row
    picks: Mapping[tuple[Site, Site], Tensor] = field(default_factory=dict)  # (site, latent) to each entry's place
    row_of: Mapping[Site, Tensor] = field(default_factory=dict)  # each entry's row, if the data is in long form

    def spread(self, site: Site, values: Tensor | float) -> Tensor | float:
        """A number for each row, in the site's dimensions."""
        if not isinstance(values, Tensor):
            return values
        assert self.plate is not None
        if self.row_of:
            return values[self.row_of[site]]
        return values.view([-1 if axis == site.axis(self.plate) else 1 for axis in range(len(site.shape))])

    def by_row(self, site: Site, entries: Tensor) -> Tensor:
        """The sum in each row of a number for each of the site's entries."""
        entries = entries.expand(site.shape)
        if self.row_of:
            rows = self.row_of[site]
            return entries.new_zeros(self.rows).index_add_(0, rows.flatten(), entries.sum_to_size(rows.shape).flatten())
        if self.plate is None:
            return entries.sum().expand(self.rows)
        return entries.movedim(site.axis(self.plate), 0).reshape(self.plate.size, -1).sum(1)

    @property
    def rows(self) -> int:
        return (1 if self.plate is None else self.plate.size) * (len(self.timeline.lengths) if self.timeline else 1)


class Program:
    """One recorded run of a model."""

    def __init__(self, call: Call, reading: Reading, dtype: torch.dtype = torch.float64) -> None:
        self.call, self.tape = call, Tape(dtype, first=not reading.parameters)
        with torch.no_grad():
            run = Run(call, reading, self.tape)
        self.sites: list[Site] = run.sites
        self.parameters: dict[str, Parameter] = run.parameters
        self.deterministic = run.deterministic
        self.subsample_sizes = run.subsample_sizes
        gappy = frozenset(site.name for site in self.sites if site.present is not None)
        self.reading = replace(reading, parameters=run.parameters, values={}, gappy=gappy)
        self.reasons: dict[str, str] = {}  # why each integrated site is not a parameter
        self._arguments: dict[Site, dict[str, Value]] = {}
        self.scopes: dict[Site, tuple[Site, ...]] = {}  # where a plan needs more latents than the site does
        self._inputs: dict[Site, frozenset[str]] = {}

    def value(self, tensor: Any) -> Any:
        """The node behind one of the model's tensors, or its compact view if it is a constant."""
        return self.tape.value(tensor)

    def recorded(self, compute: Callable[[], Tensor]) -> Value:
        """Record a further computation on the model's tensors."""
        with torch.no_grad(), self.tape:
            result = compute()
        return self.value(result)

    def arguments(self, site: Site) -> dict[str, Value]:
        """Every tensor that the site's distribution holds, by its path."""
        if site not in self._arguments:
            held = holdings(site.distribution)
            self._arguments[site] = {key: self.value(item) for key, item in held.items() if isinstance(item, Tensor)}
        return self._arguments[site]

    def inputs(self, site: Site) -> frozenset[str]:
        """The parameters and latents that the site's log-density depends on, its own value among them."""
        if site not in self._inputs:
            others = map(self.value, (site.value, site.mask, site.scale, site.component, *(site.grid or ())[:2]))
            self._inputs[site] = inputs_of(*self.arguments(site).values(), *others)
        return self._inputs[site]

    def scope(self, site: Site) -> tuple[Site, ...]:
        """The discrete latents that the site's log-density depends on, in the model's order."""
        return self.scopes.get(site) or self._latents_of(site, Role.SUMMED)

    def integrals(self, site: Site) -> tuple[Site, ...]:
        """The continuous ones."""
        return self._latents_of(site, Role.INTEGRATED)

    def _latents_of(self, site: Site, role: Role) -> tuple[Site, ...]:
        positions = sorted(self._order[name] for name in self.inputs(site) if name in self._order)
        return tuple(self.latents[position] for position in positions if self.latents[position].role is role)

    def over_states(
        self,
        site: Site,
        outputs: Sequence[Value] | Replay,
        params: Mapping[str, Tensor] | None = None,
        basis: Mapping[str, Tensor] | None = None,
    ) -> list[Tensor]:
        """Values under each state of the site's scope, each of shape (starts, *states, *compact shape).

        `params` has a leading dimension of starts, and defaults to the initial values. `basis` lists values of
        continuous latents, and adds a dimension after the states.
        """
        replay = outputs if isinstance(outputs, Replay) else Replay(outputs)
        if params is None:
            params = {name: parameter.value[None] for name, parameter in self.parameters.items()}
        listed = [latent for latent in self.scope(site) if latent.num_states <= MOST_STATES]
        held = {
            other.name: other.value[tuple(map(slice, self.value(other.value).shape))][None]
            for other in (*self.scope(site), *self.integrals(site))
            if other not in listed and other.name not in params and other.name not in (basis or ())
        }
        states = [{latent.name: latent.spread(latent.states)} for latent in listed]
        return replay.over([{**held, **params}, *states, *([] if basis is None else [basis])])

    def run(
        self, values: Mapping[str, Tensor], latents: Mapping[str, Tensor], call: Call | None = None, cast: bool = True
    ) -> Run:
        """Run the model itself, unrecorded. Call `log_prob` on the sites under the run's `mode`."""
        mode = (Casting if cast else Uncast)(self.tape.dtype)
        return Run(call or self.call, replace(self.reading, values=values), mode, latents)

    @cached_property
    def latents(self) -> list[Site]:
        """The sites that are summed or integrated out."""
        return [site for site in self.sites if site.role in (Role.SUMMED, Role.INTEGRATED)]

    @cached_property
    def summed(self) -> list[Site]:
        """The discrete latents."""
        return [site for site in self.latents if site.role is Role.SUMMED]

    @cached_property
    def position(self) -> dict[Site, int]:
        """The place of each site in the model's order."""
        return {site: position for position, site in enumerate(self.sites)}

    @cached_property
    def _order(self) -> dict[str, int]:
        return {site.name: position for position, site in enumerate(self.latents)}

    @cached_property
    def has_integrals(self) -> bool:
        """Whether some latent is neither a parameter nor a short list of states."""
        roles = {site.role for site in self.sites}
        return Role.INTEGRATED in roles or any(site.num_states > MOST_STATES for site in self.summed)

    @property
    def free(self) -> dict[str, Parameter]:
        """The parameters that are not held fixed."""
        return {name: item for name, item in self.parameters.items() if name not in self.reading.fixed}

    def nudged(
        self, generator: torch.Generator, reach: float = 1.0, values: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """The free parameters near these values, by default their own, where no coincidence holds."""
        given = values or {}
        return {name: item.nudged(given.get(name, item.value), generator, reach) for name, item in self.free.items()}

    @property
    def roles(self) -> dict[str, str]:
        """What keeps the integrated latents so when the model is read on other data."""
        return {site.name: "integrate" for site in self.sites if site.role is Role.INTEGRATED}

    @cached_property
    def priors(self) -> list[Site]:
        """The sites outside the likelihood: priors, also if `poutine.condition` holds them, and penalties."""
        latents = {site.name for site in self.latents}
        observed = [site for site in self.sites if site.role is Role.OBSERVED]
        data = [site for site in observed if not isinstance(site.distribution, dist.Unit)]
        plates = {plate for site in data for plate in site.plates}
        penalties = [
            site
            for site in observed
            if isinstance(site.distribution, dist.Unit) and data and not site.loops
            if plates.isdisjoint(site.plates) and latents.isdisjoint(self.inputs(site))
        ]
        used = {plate for site in data if self.inputs(site) for plate in site.plates}
        penalties += [
            site
            for site in data
            if site.conditioned and used and used.isdisjoint(site.plates) and not self.inputs(site)
        ]
        return [site for site in self.sites if site.role is Role.MODE or site in penalties]

    @cached_property
    def units(self) -> list[Unit]:
        """The likelihood's sites, split into independent sets of rows."""
        priors = set(self.priors)
        sites = [site for site in self.sites if site not in priors]
        latents = {site.name for site in sites if site.role is not Role.OBSERVED}
        links: dict[Site, list] = {}
        escaped: list[str] = []  # any later site may depend on these; a turn of a loop is one row anyway
        for site in sites:
            escaped += [site.name] * (site.name in latents and site.name in self.tape.escaped and not site.loops)
            links[site] = [*(self.inputs(site) & latents), *escaped, *site.loops[:1]]
        groups = connected(links)
        tensors = [item for item in leaves((*self.call.args, *self.call.kwargs.values())) if isinstance(item, Tensor)]
        lengths = max(tensors, key=Tensor.numel).shape[:1] if tensors else ()
        merged: dict[Any, list[Site]] = {}
        for group in groups:
            common = [plate for plate in group[0].plates if all(plate in site.plates for site in group)]
            # Of people and items, the rows are those that the data's first dimension runs over.
            plate = max(common, key=lambda plate: (plate.dim < 0, plate.size in lengths, -plate.dim), default=None)
            key = (plate, (plate.name, group[0].loops[:1])) if plate else (None, group[0])
            merged.setdefault(key, []).extend(group)
        return [Unit(tuple(group), plate) for (plate, _), group in merged.items()]

    @property
    def row_plate(self) -> Plate | None:
        """The plate of the rows, if all of them are in one."""
        return self.units[0].plate if len(self.units) == 1 else None

    @property
    def rows(self) -> int:
        """The number of independent rows."""
        return sum(unit.rows for unit in self.units)

    def take(self, rows: Tensor | slice, size: int | None = None, call: Call | None = None) -> Call:
        """The call with only these rows of each argument that has a dimension of `size`, by default all the rows.

        Nothing is promised of a model that holds data of its own or reduces over rows: compare before relying on it.
        """

        size, call = size or self.rows, call or self.call

        def cut(item: Any) -> Any:
            if type(item) is dict:
                return {key: cut(entry) for key, entry in item.items()}
            if type(item) in (tuple, list):
                return type(item)(map(cut, item))
            if isinstance(item, Tensor) and size in item.shape:
                return item[(slice(None),) * item.shape.index(size) + (rows,)]
            return item

        return replace(call, args=tuple(map(cut, call.args)), kwargs=cut(dict(call.kwargs)))

    @cached_property
    def named_arguments(self) -> dict[str, Any]:
        """The call's arguments, by the names that the model gives them."""
        model = self.call.model
        while isinstance(model, _bound_partial):  # an effect handler around the model, which has no signature
            model = (model.args or model.func.args)[1]  # type: ignore[attr-defined]
        signature = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
        names = [name for name, p in signature.parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"argument_{position}" for position in range(len(names), len(self.call.args))]
        return dict(zip(names, self.call.args, strict=False)) | dict(self.call.kwargs)

    def argument_holding(self, tensor: Tensor) -> str | None:
        """Words for the argument that this tensor is a view of."""
        address = tensor.untyped_storage().data_ptr()
        for name, item in self.named_arguments.items():
            if isinstance(item, Tensor) and item.untyped_storage().data_ptr() == address:
                return f"the argument {name!r}"
        return None

    def argument_with_gaps(self) -> str | None:
        """Words for the arguments that hold NaN."""
        names = [name for name, item in self.named_arguments.items() if isinstance(item, Tensor) and item.isnan().any()]
        return "from " + " or ".join(map(repr, names)) if names else None
