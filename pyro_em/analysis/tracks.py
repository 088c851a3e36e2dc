"""The sites that a loop makes at each of its steps, as one array with a dimension of time."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from ..planning import Plan
from ..program import Program, Role, Site, Timeline, inputs_of, rolled
from ..program.series import hides_states
from ..program.timeline import stem
from .observations import full_shape


class Member(NamedTuple):
    """A site, and where it stands. One of Pyro's HMMs covers a slice of steps."""

    name: str
    series: int
    steps: Any  # an int or a slice


@dataclass(eq=False)
class Track:
    """Stacked, it has the series that are written one after another, the plates of series, time, and then the rest."""

    name: str
    timeline: Timeline
    members: list[Member]
    site: Site | None  # the last member; None for `pyro.deterministic` sites
    inner: int  # where time goes among a member's own dimensions
    idle: tuple[int, ...] = ()  # a member's dimensions of size 1 that only make room for other plates

    @cached_property
    def several(self) -> bool:
        """Whether the first dimension runs over series that are written one after another."""
        return len({member.series for member in self.members}) > 1

    @cached_property
    def start(self) -> int:
        """The step of the timeline at which time starts."""
        return _start(self.timeline)

    @cached_property
    def length(self) -> int:
        lengths = self.timeline.lengths
        return (max(lengths) if self.several else lengths[self.members[0].series]) - self.start

    @property
    def axis(self) -> int:
        """The position of time."""
        return self.position(self.inner)

    def position(self, axis: int) -> int:
        """Where a member's dimension goes, if time is not put before it."""
        return self.several + axis - sum(other < axis for other in self.idle)

    def stack(self, values: Mapping[str, Tensor], lead: int = 0, fill: float | None = None) -> Tensor:
        """Values by site, after `lead` dimensions of draws. Absent steps hold NaN, or -1 among integers."""
        timed = isinstance(self.members[0].steps, slice)
        parts = [values[member.name].squeeze([lead + axis for axis in self.idle]) for member in self.members]
        axis = lead + self.axis - self.several
        if timed and len(parts) == 1:
            return parts[0]
        joined = torch.cat(parts, axis) if timed else torch.stack(parts, axis)
        count = len(self.timeline.lengths) if self.several else 1
        if joined.shape[axis] < count * self.length:
            fill = (torch.nan if joined.is_floating_point() else -1) if fill is None else fill
            joined = joined.to(torch.result_type(joined, fill))
            whole = joined.new_full((*joined.shape[:axis], count * self.length, *joined.shape[axis + 1 :]), fill)
            joined = whole.index_copy_(axis, self._slots, joined)
        return joined.unflatten(axis, (count, -1)).movedim(axis, lead) if self.several else joined

    @cached_property
    def _slots(self) -> Tensor:
        steps = torch.arange(self.length)
        return torch.cat([steps[own.steps].view(-1) + own.series * self.several * self.length for own in self.members])


def tracks_of(program: Program, plan: Plan | None = None) -> list[Track]:
    """The latents, observations and deterministic sites of every chain. An HMM's states share its site's track."""
    view = plan.view if plan is not None and plan.has_chains else rolled(program)
    found: list[Track] = []
    for timeline in (unit.timeline for unit in view.units if unit.timeline):
        found += [_track(timeline, some) for some in _alike(timeline)]
    found += _deterministic(program, found)
    own = {member.name for track in found for member in track.members}
    taken = {*program.parameters, *program.deterministic, *(site.name for site in program.sites)} - own
    for track in found:
        while track.name in taken:
            track.name += "_"
        taken.add(track.name)
    return found


def _start(timeline: Timeline) -> int:
    """The first step with data in any series. A latent before that keeps its own name."""
    strands = [own for own in timeline.strands if own.site.role is Role.OBSERVED or own.site.label is not None]
    steps = torch.cat([own.steps for own in strands] or [timeline.firsts])
    return int((steps - timeline.firsts[torch.searchsorted(timeline.firsts, steps, right=True) - 1]).min())


def _alike(timeline: Timeline) -> Iterator[list[tuple[Site, Member]]]:
    """Sites belong together if they are one latent, or come from one statement, and their names do not part them."""
    lengths = timeline.lengths
    series = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    firsts = (timeline.firsts + _start(timeline)).tolist()
    placed: dict[Site, tuple[Member, Any]] = {}

    def place(site: Site, step: int, kind: Any) -> None:
        if step >= firsts[own := int(series[step])]:
            placed[site] = Member(site.name, own, step - firsts[own]), kind

    for variable in (variable for variable in timeline.variables if not variable.carried):
        for site, step in variable.members:
            if isinstance(step, int) and not site.hidden:
                place(site, step, variable)
    for strand in timeline.strands:
        if hides_states(strand.members[0]):
            for own, site in enumerate(strand.members):
                placed[site] = Member(site.name, own, slice(lengths[own])), site.statement
        elif strand.site.role is Role.OBSERVED and not isinstance(strand.site.distribution, dist.Unit):
            for site, step in zip(strand.members, strand.steps.tolist(), strict=True):
                place(site, step, site.statement)

    counts = Counter(stem(site.name) for site in placed)
    usual: dict[Any, str] = {}
    for site in sorted(placed, key=lambda site: counts[stem(site.name)]):
        usual[placed[site][1]] = stem(site.name)
    groups: dict[tuple, list[tuple[Site, Member]]] = {}
    repeats = Counter[tuple]()
    for site, (member, kind) in placed.items():
        name = stem(site.name) if counts[stem(site.name)] > 1 else usual[kind]
        shape = site.shape if hides_states(site) else full_shape(site)
        repeats[at := (name, shape, member.series, str(member.steps))] += 1
        groups.setdefault((name, shape, repeats[at]), []).append((site, member))
    for some in groups.values():
        site, member = some[0]
        if len(some) > 1 or site.role is not Role.OBSERVED or hides_states(site) or lengths[member.series] <= 2:
            yield sorted(some, key=lambda pair: (pair[1].series, 0 if hides_states(site) else pair[1].steps))


def _track(timeline: Timeline, some: Sequence[tuple[Site, Member]]) -> Track:
    site, members = some[-1][0], [member for _, member in some]
    if hides_states(site):
        return Track(stem(site.name) if len(some) > 1 else site.name, timeline, members, site, len(site.shape))
    inner = max((site.axis(plate) + 1 for plate in timeline.plates), default=0)
    idle = set(range(len(site.shape) - site.event_rank)) - set(map(site.axis, site.plates))
    return Track(stem(site.name), timeline, members, site, inner, tuple(sorted(idle)))


def _deterministic(program: Program, tracks: Sequence[Track]) -> list[Track]:
    """Such a site stands at the step of its latest latent, or else in step with a track of as many sites."""
    loops = [track for track in tracks if isinstance(track.members[0].steps, int)]
    places = {member.name: member for track in loops for member in track.members}
    groups: dict[tuple, list[str]] = {}
    for name, value in program.deterministic.items():
        groups.setdefault((stem(name), torch.as_tensor(value).shape), []).append(name)
    found = []
    for (common, shape), names in groups.items():
        used = [inputs_of(program.value(program.deterministic[name])) & places.keys() for name in names]
        members = [max(map(places.__getitem__, some), key=lambda own: own.steps) for some in used if some]
        like = next((track for track in loops if members and members[0] in track.members), None)
        if len({member[1:] for member in members}) < len(names):
            like = next((track for track in loops if len(track.members) == len(names)), None)
            members = like.members if like else []
        if like and like.site and len(names) > 1:
            members = [member._replace(name=name) for name, member in zip(names, members, strict=True)]
            inner = like.inner if shape[: like.inner] == like.site.shape[: like.inner] else 0
            found.append(replace(like, name=common, members=members, site=None, inner=inner, idle=()))
    return found
