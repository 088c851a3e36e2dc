"""A chain of continuous latents as one vector, its path, and each strand of sites as a function of that vector."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from ...program import Node, Parameter, Plate, Program, Role, Site, Timeline, rolled
from ...program.casting import Casting
from ...program.drawing import value_shape
from ...program.loops import with_gaps_alike
from ...program.mapping import mapped
from ...program.templates import Irregular, Template, stacked_site
from ..elbo.layout import Layout
from ..guides.heads import plain_support
from .whole import Rebuilder

PATH = " path"  # the input that all the latents are read from


@dataclass(eq=False)
class Thread:
    """Sites that differ only in their step. Its tensors lead with (members, places in the series' plates)."""

    site: Site  # with a first dimension of members
    members: Sequence[Site]
    plates: tuple[Plate, ...]
    columns: Tensor  # the entries of the path that each depends on
    rows: Tensor  # of the model
    slots: Tensor  # a number for each step of each series; empty outside a chain

    @property
    def is_latent(self) -> bool:
        return self.site.role is not Role.OBSERVED

    def arranged(self, tensor: Tensor) -> Tensor:
        """From the site's shape, and any dimensions after it, to (members, places, entries)."""
        axes = (0, *map(self.site.axis, self.plates))
        tensor = tensor.expand(*self.site.shape, *tensor.shape[len(self.site.shape) :])
        return tensor.movedim(axes, tuple(range(len(axes)))).reshape(*self.rows.shape, -1)


class Path:
    """Series lie one after another in the vector, each in the model's order. Raises `Irregular` for any other model."""

    def __init__(self, program: Program) -> None:
        self.program, self.recording = program, _recorded_in_full(program)
        recording, view = self.recording, rolled(self.recording)
        if any(site.role is not Role.OBSERVED for unit in view.units if not unit.timeline for site in unit.sites):
            raise Irregular
        self.index: dict[str, Tensor] = {}  # of each latent's entries, in its own shape
        self.size = 0
        for unit in recording.units:
            own = [site for site in unit.sites if site.role is not Role.OBSERVED]
            self._number(sorted(own, key=recording.position.__getitem__))
        self.supports = {site.name: plain_support(site) for site in recording.latents}
        self._maps = self._group_supports()
        self.neighbours = torch.zeros(0, 2, dtype=torch.long)  # the slots before and after each, or -1
        self.threads = self._threads(view)
        self._rebuild = Rebuilder(recording, [thread.site for thread in self.threads])
        self._require_the_models_density()

    def constrained(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """The latents' values for an unconstrained path, and the log-Jacobian of each entry."""
        path, log_jacobian = free, torch.zeros(())
        for transform, own in self._maps:
            inside = torch.where(own, free, 0.0)
            path = torch.where(own, mapped_to := transform(inside), path)
            log_jacobian = log_jacobian + torch.where(own, transform.log_abs_det_jacobian(inside, mapped_to), 0.0)
        return path, log_jacobian

    def over(self, values: Mapping[str, Tensor], free: Tensor, read: Any) -> dict[Any, Tensor]:
        """`read(thread, site, path)` for each thread, by its position, at each of some unconstrained paths."""

        def one(given: dict[str, Tensor]) -> dict[Any, Tensor]:
            sites = self._rebuild({**values, PATH: self.constrained(given[PATH])[0]})
            with Casting():
                found = [read(thread, site, given[PATH]) for thread, site in zip(self.threads, sites, strict=True)]
            return {position: item for position, item in enumerate(found) if item is not None}

        return mapped(one, {PATH: free})

    def log_densities(self, values: Mapping[str, Tensor], free: Tensor) -> list[Tensor]:
        """For each thread, shape (paths, members, places)."""
        return list(
            self.over(values, free, lambda thread, site, _: thread.arranged(_log_density(site)).sum(-1)).values()
        )

    def by_latent(self, path: Tensor) -> dict[str, Tensor]:
        """From (..., size) to each latent's own shape."""
        return {name: path[..., index] for name, index in self.index.items()}

    def _number(self, latents: list[Site]) -> None:
        places = math.prod(plate.size for plate in latents[0].plates) if latents else 0
        sizes = [math.prod(value_shape(site)) // places for site in latents]
        numbers = self.size + torch.arange(places * sum(sizes)).view(places, sum(sizes))
        for site, own in zip(latents, numbers.split(sizes, 1) if latents else (), strict=True):
            self.index[site.name] = own.reshape(value_shape(site))
        self.size += numbers.numel()

    def _group_supports(self) -> list[tuple[Any, Tensor]]:
        maps: dict[str, tuple[Any, Tensor]] = {}
        for name, support in self.supports.items():
            if support.event_dim:
                raise Irregular
            if support is not constraints.real:
                if repr(support) not in maps:
                    maps[repr(support)] = biject_to(support), torch.zeros(self.size, dtype=torch.bool)
                maps[repr(support)][1][self.index[name]] = True
        return list(maps.values())

    def _threads(self, view: Program) -> list[Thread]:
        recording, source = self.recording, Node(PATH, (self.size,))
        nodes = {site.name: recording.value(site.value) for site in recording.latents}
        since = min(node.time for node in nodes.values())
        for name, node in nodes.items():  # its index is then a constant, which a strand stacks like any other
            node.name, node.op, node.args = "getitem", operator.getitem, (source, self.index[name])
        alike = {site.name: site for site in with_gaps_alike([recording.sites])[0]}
        indices = set(map(id, self.index.values()))
        firsts = torch.tensor([0, *(unit.rows for unit in recording.units)]).cumsum(0).tolist()
        unit_of = {
            site.name: (firsts[at], unit.plate) for at, unit in enumerate(recording.units) for site in unit.sites
        }

        def thread(members: Sequence[Site], plates: tuple[Plate, ...], slots: Tensor) -> Thread:
            templates, sizes = (
                [Template(recording, alike[site.name], {}, since) for site in members],
                [p.size for p in plates],
            )
            lines = [
                [hole.reshape(math.prod(sizes), -1) for hole in template.holes if id(hole) in indices]
                for template in templates
            ]
            none = torch.zeros(math.prod(sizes), 0, dtype=torch.long)
            columns = torch.stack([torch.cat([none, *line], 1) for line in lines])
            plate = unit_of[members[0].name][1]
            place = torch.arange(plate.size if plate else 1).view([-1 if own == plate else 1 for own in plates] or [1])
            rows = (
                torch.tensor([unit_of[site.name][0] for site in members])[:, None] + place.expand(sizes or 1).flatten()
            )
            return Thread(
                stacked_site(recording, templates, [], members[-1].name), members, plates, columns, rows, slots
            )

        threads = []
        for unit in view.units:
            if unit.timeline is None:
                threads += [thread([site], site.plates, self.neighbours[:0, 0]) for site in unit.sites]
            else:
                slots = self._add_slots(unit.timeline)
                threads += [thread(s.members, unit.timeline.plates, slots[s.steps]) for s in unit.timeline.strands]
        return threads

    def _add_slots(self, timeline: Timeline) -> Tensor:
        slots = len(self.neighbours) + torch.arange(timeline.steps * timeline.width).view(timeline.steps, -1)
        before, after = slots.roll(1, 0), slots.roll(-1, 0)
        before[timeline.firsts], after[timeline.firsts - 1] = -1, -1
        self.neighbours = torch.cat([self.neighbours, torch.stack([before, after], -1).flatten(0, 1)])
        return slots

    def _require_the_models_density(self) -> None:
        """The replay must give what the model gives, at other parameters and a random path."""
        generator = torch.Generator().manual_seed(0)
        values = self.program.nudged(generator, 1e-4)
        free = 0.5 * torch.rand(2, self.size, generator=generator, dtype=torch.float64)
        run = self.program.run(values, self.by_latent(self.constrained(free[1])[0]))
        with run.mode:
            own = {site.name: _log_density(site).expand(site.shape).sum() for site in run.sites}
        for thread, found in zip(self.threads, self.log_densities(values, free), strict=True):
            if not torch.allclose(found[1].sum(1), torch.stack([own[s.name] for s in thread.members]), equal_nan=True):
                raise Irregular


def _log_density(site: Site) -> Tensor:
    """A latent keeps its prior under a mask, since that integrates to 1."""
    return site.weighted_log_prob() if site.role is Role.OBSERVED else site.log_prob()


def _recorded_in_full(program: Program) -> Program:
    """The program's own graph holds only for latents that are the same in all series. Parameters have no such limit."""
    if any(isinstance(site.scale, Tensor) or site.scale != 1 for site in program.latents):
        raise Irregular
    latents = {site.name: Parameter(site.name, site.value.contiguous(), constraints.real) for site in program.latents}
    reading = replace(program.reading, parameters={**program.parameters, **latents})
    recording = Program(Layout(program).call, replace(reading, modes=reading.modes | latents.keys()))
    recording.parameters = program.parameters
    for site in (site for site in recording.sites if site.name in latents):
        site.role = Role.INTEGRATED
    return recording
