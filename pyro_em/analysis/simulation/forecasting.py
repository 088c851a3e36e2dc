"""Forecasts: the model is read on longer series whose last steps are not observed, and is then run forward."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ...errors import IntractableError
from ...estimate import Estimate
from ...planning import make_plan
from ...program import Call, Program, isolated, record
from ...program.drawing import Unseen, under
from ...program.holdings import holdings
from ...program.series import hides_states
from ...program.statements import append_dims
from ..feedback import Feedback
from ..observations import as_counts, full_shape, require_simulable, with_arguments
from ..stacking import arguments_of, rebuilt, stack_tracks
from ..tracks import Track, tracks_of
from .horizon import Horizon
from .simulator import BLOCK, STATES, Simulator

_WINDOWS = 64, 512, 4096, 32768  # of recent steps, to try in place of a long series


@dataclass(frozen=True)
class Forecast:
    """The next steps of each series, at the fitted parameters. Names and layout are those of `stacked=True`."""

    observations: dict[str, Tensor]  # joint draws, of shape (draws, *series, steps, ...)
    states: dict[str, Any]  # each latent's distribution, of batch shape (*series, steps)
    time: Tensor  # the position of each step in its series, of shape (*series, steps)


def forecast(
    estimate: Estimate, program: Program, steps: int, future: Mapping[str, Any], draws: int, seed: int | None
) -> Forecast:
    """For a program that came from `Estimate.on`."""
    for name, count in (("steps", steps), ("draws", draws)):
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
            raise ValueError(f"{name}={count!r}: give a whole number, at least 1")
    if not isinstance(future, Mapping):
        raise TypeError("give `future` by the names of the model's arguments, as in future={'x': values}")
    if (plan := estimate.plan_for(program)) is None:
        raise IntractableError("`forecast` needs the exact posterior of a chain, and this model has none")
    require_simulable(program)
    with isolated(seed), estimate.modules(), torch.no_grad():
        horizon = Horizon(Feedback(program, tracks_of(program, plan)), int(steps))
        ahead = _Ahead(horizon, horizon.call(future), estimate.params)
        before, after = (own.pointwise(estimate.params).sum() for own in (plan, ahead.plan))
        if not torch.allclose(before, after, 1e-9, 1e-6):
            raise IntractableError(
                "the model cannot be forecast, since longer arguments change what it says of the past, as after "
                "`x - x.mean()` or `t / len(y)`. Compute such summaries outside the model, and pass them in."
            )
        observations, states = ahead.recent().draw(int(draws))
    return Forecast(observations, states, horizon.time())


class _Ahead:
    """The model on longer arguments, less the first `cut` steps."""

    def __init__(self, horizon: Horizon, call: Call, params: Mapping[str, Tensor], cut: int = 0) -> None:
        self.horizon, self.params, self.cut, before = horizon, params, cut, horizon.feedback
        reading = replace(before.program.reading, values=params)
        try:
            self.program = record(call, reading)
        except (RuntimeError, ValueError, IndexError) as error:
            raise self._too_rigid(f"it fails on longer arguments ({error})") from error
        if new := sorted(self.program.parameters.keys() - params.keys()):
            raise self._too_rigid(f"a longer series has a parameter that was not fitted, {new[0]!r}")
        self.feedback = Feedback(self.program, copies=before.copies)
        self.tracks = [track for track in self.feedback.tracks if track.site is not None]
        self.ends = self._ends()
        self.past = {name: own for track in self.tracks for name, own in self._past(track).items()}
        hidden = {site.name: self.past[site.name] for site in self.feedback.sites if site.name in self.past}
        labels = {site.name for site in self.feedback.sites if site.label is not None}
        unseen = record(under(Unseen(hidden, labels), call), reading)
        self.plan = make_plan(unseen)
        self.posterior = self.plan.posterior(params)
        marginals = stack_tracks(self.tracks, self.posterior.marginals())
        self.states = {
            track.name: rebuilt(own, {key: self._next(track, part) for key, part in arguments_of(own).items()})
            for track in self.tracks
            if (own := marginals.get(track.name)) is not None
        }

    @staticmethod
    def _too_rigid(reason: str) -> IntractableError:
        return IntractableError(
            f"the model cannot be forecast, since {reason}. Let it take the length of each series from its data, "
            "with one series to a row or to a tensor, and pass whatever varies with time as an argument."
        )

    def _ends(self) -> dict[Track, Tensor]:
        before = list(dict.fromkeys(track.timeline for track in self.horizon.feedback.tracks))
        after = list(dict.fromkeys(track.timeline for track in self.tracks))
        grown = [[length + self.horizon.steps - self.cut for length in own.lengths] for own in before]
        if grown != [own.lengths for own in after]:
            raise self._too_rigid("its series do not grow with its arguments")
        twins = dict(zip(after, before, strict=True))
        return {own: self.horizon.ends(replace(own, timeline=twins[own.timeline])) - self.cut for own in self.tracks}

    def _past(self, track: Track) -> dict[str, Tensor]:
        """For each member, flags over its series and any steps of its own, with no dimensions after those."""
        ends, found = self.ends[track], {}
        for name, series, steps in track.members:
            own = (ends[series] if track.several else ends).reshape(track.site.shape[: track.inner])  # type: ignore[union-attr]
            found[name] = steps < own if isinstance(steps, int) else torch.arange(steps.stop) < own[..., None]
        return found

    def _next(self, track: Track, values: Tensor, lead: int = 0) -> Tensor:
        """The steps of a stacked array that follow each series' end."""
        index = self.ends[track][..., None] + torch.arange(self.horizon.steps)
        axis = lead + track.axis
        return values.take_along_dim(append_dims(index[(None,) * lead], values.dim() - axis - 1), axis)

    def recent(self) -> "_Ahead":
        """The same forecast from only the last steps of long HMMs, if those give the same states and distributions."""
        before, shortest = self.horizon.feedback, min(int(ends.min()) for ends in self.ends.values())
        if not all(map(hides_states, self.feedback.sites)) or len(self.program.latents):
            return self
        for cut in (shortest - window for window in _WINDOWS if 4 * window < shortest):

            def shorter(name: str, item: Any, cut: int = cut) -> Any:
                if name in before.arguments and (time := before.time_of(name)):
                    return item.narrow(time[1], cut, item.shape[time[1]] - cut)
                return item - cut if self.horizon.is_length(name) else item

            try:
                other = _Ahead(self.horizon, with_arguments(self.program, shorter), self.params, cut)
            except IntractableError:
                return self
            if all(map(_same_tail, self._decisive(), other._decisive())):
                return other
        return self

    def _decisive(self) -> list[Tensor]:
        held = [item for site in self.feedback.sites for item in holdings(site.distribution).values()]
        held += [part for own in self.states.values() for part in arguments_of(own).values()]
        return [item for item in held if isinstance(item, Tensor)]

    def draw(self, count: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The future observations, and the distributions of the future states."""
        feedback, simulator = self.feedback, Simulator(self.program, self.feedback)
        follows = simulator.states_follow_lags
        sites = {site.name: site for site in self.program.sites}
        data = {name: own for name, own in feedback.by_site(feedback.data).items() if sites[name].label is None}
        past = {name: append_dims(own, len(full_shape(sites[name])) - own.dim()) for name, own in self.past.items()}
        known = {name: ~own.isnan() & past.get(name, True) for name, own in data.items()}
        # The posterior has an HMM's states, and a mixture's class, under the name of the observed site.
        keys = {name: name + STATES * hides_states(site) for name, site in sites.items()}
        keys = {name: key for name, key in keys.items() if key not in data}
        if follows:
            known |= {key: (past if key == name else self.past)[name] for name, key in keys.items() if name in past}
        observations, states = [], []
        size = max(1, BLOCK // sum(math.prod(full_shape(site)) for site in sites.values()))
        for block in torch.arange(count).split(size):
            held = {keys[name]: own for name, own in self.posterior.draw(len(block)).items() if name in keys}
            held |= {name: own.nan_to_num().expand(len(block), *own.shape) for name, own in data.items()}
            drawn = simulator.run({}, held, known, len(block))
            observations.append(self._future({name: as_counts(sites[name], drawn[name]) for name in data}))
            if follows:
                states.append(self._future({name: drawn[key] for name, key in keys.items() if key in drawn}))
        frequencies = {name: _empirical(self.states[name], own) for name, own in _joined(states).items()}
        return _joined(observations), self.states | frequencies

    def _future(self, drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tracks = [track for track in self.tracks if track.members[0].name in drawn]
        return {track.name: self._next(track, track.stack(drawn, 1), 1) for track in tracks}


def _joined(blocks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([block[name] for block in blocks]) for name in (blocks[0] if blocks else ())}


def _same_tail(whole: Tensor, part: Tensor) -> bool:
    return torch.allclose(whole[tuple(slice(-size, None) for size in part.shape)], part, 1e-10, 1e-10, equal_nan=True)


def _empirical(like: Any, draws: Tensor) -> Any:
    """A distribution of the same kind with the draws' frequencies, or else the draws themselves."""
    if not like.has_enumerate_support:
        return dist.Empirical(draws.movedim(0, len(like.batch_shape)), torch.zeros(*like.batch_shape, len(draws)))
    same = like.enumerate_support(expand=False)[:, None] == draws
    logits = same.reshape(*same.shape[: 2 + len(like.batch_shape)], -1).all(-1).double().mean(1).log().movedim(0, -1)
    binary = isinstance(like, torch.distributions.Bernoulli)
    return rebuilt(like, {"logits": logits.diff()[..., 0] if binary else logits})
