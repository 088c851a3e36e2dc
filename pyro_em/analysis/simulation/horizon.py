"""A model's arguments, made longer by the steps that a forecast covers."""

import numbers
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...data import convert
from ...errors import IntractableError
from ...program import Call, Timeline
from ...program.statements import append_dims
from ..feedback import Feedback, Source
from ..observations import each_entry, with_arguments
from ..tracks import Track


class Horizon:
    """A series ends with its data, but one of several in a plate ends at its last observation."""

    def __init__(self, feedback: Feedback, steps: int) -> None:
        self.feedback, self.steps = feedback, steps
        self._arguments: dict[str, Any] = {}
        with_arguments(feedback.program, self._arguments.setdefault)
        self.tracks = [track for track in feedback.tracks if track.members[0].name in feedback.numbers]
        if not self.tracks:
            raise IntractableError("`forecast` needs a chain; `pyro_em.explain` shows whether the model has one")
        if not feedback.sources:
            raise IntractableError(
                f"`forecast` makes the series longer, so site {self.tracks[0].members[0].name!r} must observe an "
                "argument of the model as it is. Pass the observations in, and transform them before the call."
            )

    @cached_property
    def _ends(self) -> dict[Timeline, Tensor]:
        """The number of steps so far, of shape (series written one after another, *plates)."""
        found: dict[Timeline, Tensor] = {}
        for track in self.tracks:
            timeline = track.timeline
            ends = torch.tensor(timeline.lengths).view(-1, *[1] * len(timeline.sizes)) - track.start
            if timeline.width > 1:
                seen = ~track.stack(self.feedback.by_site(self.feedback.data)).isnan()
                seen = seen.reshape(-1, *timeline.sizes, track.length, seen.shape[track.axis + 1 :].numel()).any(-1)
                ends = (seen * torch.arange(1, track.length + 1)).amax(-1)
            found[timeline] = ends.maximum(found.get(timeline, ends))
        return found

    def ends(self, track: Track) -> Tensor:
        """The same, in the shape that a track has before its time."""
        ends = self._ends[track.timeline]
        return ends if track.several else ends[track.members[0].series]

    def time(self) -> Tensor:
        """The positions that the next steps would have in the argument that holds the series."""
        track, _, offset = next(iter(self.feedback.sources.values()))
        return self.ends(track)[..., None] + offset + torch.arange(self.steps)

    def _starts(self, name: str) -> Tensor:
        """Where the future starts along a source's time, which has size 1 here. It is 0 where nothing is observed."""
        (track, axis, offset), feedback = self.feedback.sources[name], self.feedback
        entries, starts = track.stack(feedback.numbers), torch.zeros(sum(feedback.sizes) + 1, dtype=torch.long)
        starts[entries] = append_dims(self.ends(track) + offset, entries.dim() - track.axis).expand(entries.shape)
        starts[-1] = 0
        return starts[feedback.origins[name]].amax(axis, keepdim=True)

    def call(self, future: Mapping[str, Any]) -> Call:
        """With the future covariates in place, and each series' last value standing in for what it will observe."""
        given: dict[str, Any] = {}
        for name, item in future.items():
            each_entry(name, _converted(item), given.setdefault)
        timed = {name: own for name in self.feedback.arguments if (own := self.feedback.time_of(name))}
        if unknown := sorted(given.keys() - timed.keys()):
            raise ValueError(f"`future` names {unknown[0]!r}, but the arguments that run over time are {list(timed)}")

        def longer(name: str, item: Any) -> Any:
            if name in timed:
                return self._longer(name, *timed[name], given.get(name))
            return item + self.steps if self.is_length(name) else item

        return with_arguments(self.feedback.program, longer)

    def is_length(self, name: str) -> bool:
        """Whether an argument gives the lengths of the series, which no distribution has a use for."""
        item = self._arguments[name]
        whole = isinstance(item, numbers.Integral) or (isinstance(item, Tensor) and item.dtype == torch.long)
        if not whole or isinstance(item, bool) or name in self.feedback.watched.held:
            return False
        own = torch.as_tensor(item).flatten()
        sizes = [
            torch.tensor([self.feedback.arguments[key].shape[at.axis]]) for key, at in self.feedback.sources.items()
        ]
        offsets = {0, *(source.offset for source in self.feedback.sources.values())}
        sizes += [ends.flatten() + offset for ends in self._ends.values() for offset in offsets]
        return any(torch.equal(own, size) for size in sizes)

    def _longer(self, name: str, source: str, axis: int, future: Tensor | None) -> Tensor:
        feedback, item = self.feedback, self.feedback.arguments[name]
        own: Source = feedback.sources[source]
        size, starts = item.shape[axis], self._starts(source)
        starts = starts + size - feedback.arguments[source].shape[own.axis]
        if axis == own.axis:  # series that share a covariate's column find its future after the longest of them
            starts = append_dims(starts, max(item.dim() - starts.dim(), 0))
            starts = starts.amax(tuple(range(item.dim(), starts.dim()))) if starts.dim() > item.dim() else starts
            shared = [dim for dim, length in enumerate(starts.shape) if length not in (1, item.shape[dim])]
            starts = starts.amax(shared, keepdim=True) if shared else starts
            starts = starts.where(starts > 0, starts.amax(tuple(range(axis, item.dim())), keepdim=True))
        else:
            starts = starts.max()
        ahead = append_dims(torch.arange(size + self.steps), item.dim() - axis - 1) - starts
        ahead = ahead.expand(*item.shape[:axis], -1, *item.shape[axis + 1 :])
        longer = item.gather(axis, (ahead.clamp(max=-1) + starts).clamp(0, size - 1))
        shape = (*item.shape[:axis], self.steps, *item.shape[axis + 1 :])
        if future is None:
            if name in feedback.watched.read and self._varies(name, axis, longer):
                raise ValueError(
                    f"the model reads {name!r} at each step, so a forecast needs its next values: "
                    f"pass future={{{name!r}: ...}}, of shape {shape}"
                )
            return longer if name not in feedback.origins else longer.where(ahead < 0, self._filled(name, longer))
        if not isinstance(future, Tensor) or future.shape != shape:
            have = f"has shape {tuple(future.shape)}" if isinstance(future, Tensor) else "is not an array"
            raise ValueError(f"future[{name!r}] {have}, but {self.steps} more steps of it have shape {shape}")
        if (future.isnan() & ~self._drawn(name, axis)).any():
            raise ValueError(f"future[{name!r}] holds NaN; only its columns of observations and their lags may")
        future = future.gather(axis, ahead.clamp(0, self.steps - 1))
        return longer.where(ahead < 0, future.where(~future.isnan(), self._filled(name, longer)))

    def _filled(self, name: str, values: Tensor) -> Tensor:
        """With some observation in place of each NaN."""
        seen = self.feedback.data[self.feedback.origins[name]] if name in self.feedback.origins else values[:0]
        return values.nan_to_num(float(seen.double().nanmedian()))

    def _drawn(self, name: str, axis: int) -> Tensor:
        """The columns that the forecast itself will fill."""
        origin = self.feedback.origins.get(name)
        return torch.tensor(False) if origin is None else (origin >= 0).any(axis, keepdim=True)

    def _varies(self, name: str, axis: int, values: Tensor) -> bool:
        """Whether some column is neither drawn nor constant, as an intercept is."""
        changes = (values != values.narrow(axis, 0, 1)).any(axis, keepdim=True)
        return bool((changes & ~self._drawn(name, axis)).any())


def _converted(item: Any) -> Any:
    return {key: _converted(entry) for key, entry in item.items()} if type(item) is dict else convert(item)
