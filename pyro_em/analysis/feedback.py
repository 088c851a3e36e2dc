"""Which entries of a model's arguments hold its observations, so that a simulation can put its own draws there."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import IntractableError
from ..program import Call, Program, Role
from ..program.holdings import holdings
from ..program.series import hides_states
from ..program.sites import support_of
from ..program.watching import OUTSIDE, Watched
from .observations import arguments, data_sites, full_shape, observed, with_arguments
from .tracks import Track, tracks_of

_LONGEST_LAG = 60  # that is looked for among the covariates
_GLANCE = 32  # steps that are compared before a whole column is


class Source(NamedTuple):
    """An argument whose entries a track observes. Step t is at t + `offset` along `axis`."""

    track: Track
    axis: int
    offset: int


class Copy(NamedTuple):
    """A column of an argument that repeats a column of a source, `shift` places later."""

    argument: str
    column: int
    source: str
    source_column: int
    shift: int


class Feedback:
    """The entries of all the observed sites are numbered in one run. An origin is such a number, or -1 for none."""

    def __init__(
        self, program: Program, tracks: Sequence[Track] | None = None, copies: Sequence[Copy] | None = None
    ) -> None:
        self.program, self.sites = program, data_sites(program)
        self.tracks = tracks_of(program) if tracks is None else tracks
        self._copies = copies
        self.sizes = [math.prod(full_shape(site)) for site in self.sites]
        looped = len({site.statement for site in self.sites}) < len(self.sites)
        self.in_series = bool(self.tracks) or looped or any(map(hides_states, self.sites))

    @cached_property
    def arguments(self) -> dict[str, Tensor]:
        return arguments(self.program)

    def flat(self, values: Mapping[str, Tensor], lead: int = 0) -> Tensor:
        """Values by site, as one vector after `lead` dimensions."""
        parts = [values[site.name] for site in self.sites]
        return torch.cat([part.reshape(*part.shape[:lead], -1).double() for part in parts], -1)

    def by_site(self, flat: Tensor) -> dict[str, Tensor]:
        """The inverse of `flat`."""
        parts = zip(self.sites, flat.split(self.sizes), strict=True)
        return {site.name: part.view(full_shape(site)) for site, part in parts}

    @cached_property
    def data(self) -> Tensor:
        """The observations, with NaN where they are missing or masked."""
        return self.flat({site.name: observed(site) for site in self.sites})

    @cached_property
    def numbers(self) -> dict[str, Tensor]:
        return self.by_site(torch.arange(sum(self.sizes)))

    @cached_property
    def watched(self) -> Watched:
        return Watched(self.program, lambda watch: with_arguments(self.program, watch))

    @cached_property
    def _selected(self) -> tuple[dict[str, Tensor], set[str]]:
        """The origins of the arguments that `obs=` selects from, and the sites that do so."""
        origins, plain, data = {}, set(), self.by_site(self.data)
        given = {site.name: self.watched.observes(site.name) for site in self.sites}
        for name, item in self.arguments.items():
            sites = [site for site, names in given.items() if name in names]
            if not sites:
                continue
            counted = {**self.arguments, name: torch.arange(1.0, item.numel() + 1).view(item.shape)}
            origin = torch.full((item.numel(),), -1)
            with suppress(RuntimeError, IndexError, KeyError):  # it is an index, or is no part of a selection
                for site, found in zip(sites, self.watched.replay(sites, counted), strict=True):
                    places = found.expand(data[site].shape).long() - 1
                    inside = (places >= 0) & (places < item.numel())
                    same = inside & (item.flatten()[places * inside] == data[site])
                    if (same | data[site].isnan()).all():
                        origin[places[inside]] = self.numbers[site][inside]
                        origins[name] = origin.view(item.shape)
                        plain.add(site)
        return origins, plain

    @cached_property
    def sources(self) -> dict[str, Source]:
        """The arguments that hold series."""
        found: dict[str, Source] = {}
        for track in (track for track in self.tracks if track.members[0].name in self.numbers):
            numbers = track.stack(self.numbers).movedim(track.axis, -1)
            steps = torch.full((sum(self.sizes) + 1,), -1)  # the last stands for none
            steps[numbers] = torch.arange(track.length).expand(numbers.shape)
            steps[-1] = -1
            for name, origin in self._selected[0].items():
                if name not in found and origin.dim() and ((own := steps[origin]) >= 0).any():
                    places = (own >= 0).nonzero()
                    offsets = places - own[own >= 0][:, None]
                    steady = (offsets == offsets[0]).all(0).tolist()
                    if any(steady):
                        axis = steady.index(True)
                        found[name] = Source(track, axis, int(offsets[0, axis]))
        return found

    def is_observed(self, name: str) -> bool:
        """Whether an argument holds series and nothing else, but for padding."""
        if name not in self.sources or self.sources[name].offset > 0:
            return False
        return bool((self._selected[0][name] >= 0).any(self.sources[name].axis).all())

    def time_of(self, name: str) -> tuple[str, int] | None:
        """The source that an argument runs along with, and the argument's own axis of time."""
        if name in self.sources:
            return name, self.sources[name].axis
        for copy in (copy for copy in self.copies if copy.argument == name):
            return copy.source, self.sources[copy.source].axis
        shape = self.arguments[name].shape
        # The covariates of the third of a list of series are the third of their own list.
        for source in sorted(self.sources, key=lambda source: source.partition(".")[2] != name.partition(".")[2]):
            (_, axis, offset), theirs = self.sources[source], self.arguments[source].shape
            sizes = range(theirs[axis] - max(offset, 0) - 1, theirs[axis] + 1)
            if len(shape) > axis and shape[:axis] == theirs[:axis] and shape[axis] in sizes:
                return source, axis
            if found := [at for at, size in enumerate(shape) if size in sizes and size not in theirs[:axis]]:
                return source, found[0]
        return None

    @cached_property
    def copies(self) -> Sequence[Copy]:
        """Covariates that are lags of the observations, which only their values can show."""
        if self._copies is not None:
            return self._copies
        data = torch.cat([self.data, torch.tensor([torch.nan])])
        return [
            copy
            for source, (_, axis, _) in self.sources.items()
            for name in sorted(self.watched.read & self.arguments.keys())
            if self.arguments[name].dim() > axis
            for copy in self._shifted(name, source, by_column(data[self._selected[0][source]], axis))
        ]

    def _shifted(self, name: str, source: str, theirs: Tensor) -> Iterator[Copy]:
        axis, item = self.sources[source].axis, self.arguments[name]
        ours, spare = by_column(item.double(), axis), theirs.shape[1] - item.shape[axis]
        if item.shape[:axis] != self.arguments[source].shape[:axis] or abs(spare) > _LONGEST_LAG:
            return
        own = self._selected[0].get(name)
        free = torch.ones(ours.shape[2], dtype=torch.bool) if own is None else (by_column(own, axis) < 0).all(1).all(0)
        for shift in range(1 - max(spare, 0), _LONGEST_LAG + 1) if free.any() else ():
            late, early = _overlap(ours, theirs, shift)
            glance = late[:1, :_GLANCE, :, None] - early[:1, :_GLANCE, None, :]
            for column, other in (
                (~(glance.abs() > 1e-6 * early[:1, :_GLANCE, None].abs()).any(1)[0]).nonzero().tolist()
            ):
                if free[column] and _repeats(late[..., column], early[..., other]):
                    free[column] = False
                    yield Copy(name, column, source, other, shift)

    @cached_property
    def origins(self) -> dict[str, Tensor]:
        """For each argument that holds observations, be it as data or as lags."""
        origins = {name: origin.clone() for name, origin in self._selected[0].items()}
        for copy in self.copies:
            axis = self.sources[copy.source].axis
            own = origins.setdefault(copy.argument, torch.full(self.arguments[copy.argument].shape, -1))
            late, early = _overlap(by_column(own, axis), by_column(origins[copy.source], axis), copy.shift)
            late[..., copy.column] = early[..., copy.source_column]
        return origins

    @cached_property
    def lagged(self) -> dict[str, Tensor]:
        """The origins of the arguments that some distribution reads."""
        if not self.in_series:
            return {}
        computed = [site.name for site in self.sites if site.name not in self._selected[1]]
        for name in sorted(self.watched.held):
            sites = [site for site in computed if name in self.watched.observes(site)]
            if sites and (name == OUTSIDE or self._reads_back(sites, name)):
                raise IntractableError(
                    f"site {sites[0]!r} observes values computed from {name!r}, which the model also reads as lags, "
                    "so a simulation cannot feed its own draws back. Pass the observations as an argument, and "
                    "transform them before the call."
                )
        return {name: origin for name, origin in self.origins.items() if name in self.watched.read}

    def _reads_back(self, sites: list[str], name: str) -> bool:
        """Whether some distribution changes with the entries of an argument that these sites' data comes from."""
        with torch.enable_grad():
            item = self.arguments[name].double().clone().requires_grad_()
            value = torch.cat([own.flatten() for own in self.watched.replay(sites, {**self.arguments, name: item})])
            if not value.requires_grad:
                return True
            used = torch.autograd.grad(value, item, torch.rand_like(value))[0] != 0
        generator = torch.Generator().manual_seed(0)  # a slope of 0 would hide the lag
        params = {key: own.nudged(own.value, generator) for key, own in self.program.free.items()}
        changed = self.call_with({name: item.detach() + 0.5 * used})
        runs = [self.program.run(params, {}, call).sites for call in (None, changed)]
        return any(
            isinstance(before, Tensor) and not torch.allclose(before, after, equal_nan=True)
            for pair in zip(*runs, strict=True)
            if pair[0].role is not Role.MODE
            for before, after in zip(*(holdings(own.distribution).values() for own in pair), strict=True)
        )

    @cached_property
    def _whole(self) -> Tensor:
        """Whether each entry is discrete, and last a True that stands for none."""
        discrete = [support_of(site.distribution).is_discrete for site in self.sites]
        return torch.tensor([*discrete, True]).repeat_interleave(torch.tensor([*self.sizes, 1]))

    def fed(self, flat: Tensor) -> dict[str, Tensor]:
        """The lagged arguments with these observations (..., entries) in them. A NaN leaves an entry as it is."""
        found = {}
        for name, origin in self.lagged.items():
            item, values = self.arguments[name], flat[..., origin]
            values = values.where((origin >= 0) & ~values.isnan(), item)
            found[name] = values.to(item.dtype) if self._whole[origin].all() else values
        return found

    def call_with(self, changed: Mapping[str, Tensor]) -> Call:
        """The program's call, with other values for some of its tensors."""
        return with_arguments(self.program, changed.get) if changed else self.program.call


def by_column(item: Tensor, axis: int) -> Tensor:
    """A view as (what comes before time, time, what comes after)."""
    return item.reshape(math.prod(item.shape[:axis]), item.shape[axis], -1)


def _overlap(ours: Tensor, theirs: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    """Views of ours at t and theirs at t − shift, for every t that both have."""
    first = max(shift, 0)
    count = max(min(ours.shape[1] - first, theirs.shape[1] - first + shift), 0)
    return ours[:, first : first + count], theirs[:, first - shift : first - shift + count]


def _repeats(late: Tensor, early: Tensor) -> bool:
    """Whether two columns are the same, in more places than chance would give."""
    both = ~(late.isnan() | early.isnan())
    late, early = late[both], early[both]
    if not torch.allclose(late, early, 1e-6, 0):
        return False
    counts = early.unique(return_counts=True)[1]
    return len(counts) >= 4 or (len(counts) > 1 and len(early) >= 20 and int(counts.max()) <= len(early) - 4)
