"""Run a model forward, for many draws at once, with each series reading its own draws as its lags."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as kinds

from ...errors import IntractableError
from ...program import Program, Role, Site
from ...program.drawing import Drawn, expanded
from ...program.mapping import FreshNoise, Refreshing, mapped
from ...program.modules import module_mode
from ...program.series import draw_series, hides_states
from ...program.statements import append_dims, peel
from ..feedback import Feedback
from ..observations import full_shape

BLOCK = 2**22  # entries that the draws made together may hold at one site
STATES = " states"  # after the name of an HMM's site
_ZERO, _HELD, _FED = " zero", " held ", " fed "
# These use the same random numbers for an entry, whatever their arguments.
_STEADY = kinds.Normal, kinds.MultivariateNormal, kinds.LogNormal, kinds.Laplace, kinds.Bernoulli, kinds.Categorical
Values = Mapping[str, Tensor]


class Simulator:
    """Each draw goes into the model's arguments as it is made, where later steps of a loop find it.

    One of Pyro's HMMs takes all its lags beforehand. So it is run again, with the same noise and the last run's draws
    as lags, until nothing changes. Each run settles one more step at least, and mostly far more.
    """

    def __init__(self, program: Program, feedback: Feedback | None = None) -> None:
        self.program, self.feedback = program, feedback or Feedback(program)
        self._series = [site for site in self.feedback.sites if hides_states(site)]

    def data(self, params: Values, count: int = 1) -> dict[str, Tensor]:
        """A data set for each draw of the parameters, by observed site, with the draws along dimension 0.

        A parameter that is left out keeps the program's value. Missing and masked entries are drawn too.
        """
        return self.run(params, {}, {}, len(next(iter(params.values()))) if params else count, latents=False)

    def run(self, params: Values, held: Values, known: Values, count: int, latents: bool = True) -> dict[str, Tensor]:
        """Sites take their `held` values, which have a dimension of draws: everywhere, or only where `known`."""
        given = {**params, **{_HELD + name: value for name, value in held.items()}, _ZERO: torch.zeros(count)}
        sizes = [math.prod(full_shape(site)) * (1 + 7 * hides_states(site)) + 1 for site in self.program.sites]
        size = max(1, BLOCK // max(sizes, default=1))
        with torch.no_grad(), module_mode(False, self.program.call.model):
            blocks = [
                self._settled({name: value[start : start + size] for name, value in given.items()}, known, latents)
                for start in range(0, count, size)
            ]
        wanted = blocks[0] if latents else [site.name for site in self.feedback.sites]
        return {name: torch.cat([block[name] for block in blocks]) for name in wanted}

    def _settled(self, given: dict[str, Tensor], known: Values, latents: bool) -> dict[str, Tensor]:
        feedback = self.feedback
        if not feedback.lagged:
            return self._once(given, known, latents)
        whole = {key.removeprefix(_HELD) for key in given if key.startswith(_HELD)} - known.keys()
        flat = feedback.data.expand(len(given[_ZERO]), -1)
        times = {site.name: len(site.shape) for site in self._series}
        first = min(
            (int(known[name].long().cumprod(at).sum(at).min()) for name, at in times.items() if name in known),
            default=0,
        )
        last = max([len(feedback.sites) - len(times), *(full_shape(site)[times[site.name]] for site in self._series)])
        for step in range(first + 1, max(last, first + 1) + 1):
            given |= {_FED + name: value for name, value in feedback.fed(flat).items()}
            noise, redrawn = torch.get_rng_state(), step > first + 1
            drawn = self._once(given, known, True)
            before, flat = flat, feedback.flat(drawn, 1)
            if self._at_once or (redrawn and self._steady and _same(before, flat)):
                break
            given |= {_HELD + name: value for name, value in drawn.items()}
            known = {name: own for name, own in self._up_to(step, known, drawn).items() if name not in whole}
            if self._steady and redrawn:  # the first run spent its noise on the latents too
                torch.set_rng_state(noise)
        return drawn

    @cached_property
    def states_follow_lags(self) -> bool:
        """Whether the latents read the observations, and so have to be drawn along with them."""
        watched, lagged = self.feedback.watched, self.feedback.lagged.keys()
        return bool(lagged) and any(
            watched.reads(site, ("transition", "_trans") if hides_states(site) else "") & lagged
            for site in watched.sites
            if hides_states(site) or site.role in (Role.SUMMED, Role.INTEGRATED)
        )

    @cached_property
    def _at_once(self) -> bool:
        """Whether a loop reads each lag after it has been drawn."""
        return not self._series and self.feedback.watched.reads_late(self.feedback.lagged)

    @cached_property
    def _steady(self) -> bool:
        """Whether each step gets the same noise in each run. If not, a run takes new noise and settles one step."""
        emissions = [
            own.observation_dist for site in self._series if type(own := site.distribution) is dist.DiscreteHMM
        ]
        return all(isinstance(peel(emission, None, 0)[0], _STEADY) for emission in emissions)

    def _up_to(self, step: int, known: Values, drawn: Values) -> dict[str, Tensor]:
        """Flags for what has settled after so many runs. What has none is held everywhere."""
        early: dict[str, Tensor] = {}
        count = 0
        for site in (site for site in self.program.sites if site.name in drawn and not site.hidden):
            if hides_states(site):
                shape = full_shape(site)[len(site.shape) :]
                early[site.name + STATES] = torch.arange(shape[0]) < step
                early[site.name] = append_dims(early[site.name + STATES], len(shape) - 1)
            else:
                early[site.name] = torch.tensor(count < step)
                count += site.name in self.feedback.numbers
        moving = early if self.states_follow_lags else self.feedback.numbers
        return {name: early[name] | known.get(name, False) for name in moving}

    @cached_property
    def _writes(self) -> dict[str, list[tuple[str, Tensor, Tensor]]]:
        """For each site of a loop: an argument, places in it, and the site's entries that go there."""
        feedback = self.feedback
        found: dict[str, list] = {site.name: [] for site in feedback.sites}
        firsts = torch.tensor([0, *feedback.sizes]).cumsum(0)
        for name, origin in feedback.lagged.items() if len(found) > 1 else ():
            numbers, places = origin.flatten().sort()
            edges = torch.searchsorted(numbers, firsts).tolist()
            for site, first, start, end in zip(found, firsts, edges, edges[1:], strict=False):
                found[site].append((name, places[start:end], numbers[start:end] - first))
        return found

    def _once(self, given: Values, known: Values, latents: bool) -> dict[str, Tensor]:
        program, writes = self.program, self._writes

        def one(values: dict[str, Tensor]) -> dict[str, Tensor]:
            fed = {name: values[_FED + name].clone() for name in self.feedback.lagged}
            found: dict[str, Tensor] = {}
            mode = Refreshing(fed.values())

            def pick(site: Site) -> Tensor:
                value, where = values.get(_HELD + site.name), known.get(site.name)
                if value is None or where is not None:
                    with FreshNoise(values[_ZERO]):
                        drawn = _draw(site, values, known, found)
                    value = drawn if value is None or where is None else value.to(drawn.dtype).where(where, drawn)
                with torch._C.DisableTorchFunction():
                    for name, places, entries in writes.get(site.name, ()):
                        fed[name].view(-1)[places] = value.reshape(-1)[entries].to(fed[name].dtype)
                    if writes.get(site.name) and not self._at_once:
                        mode.refresh()
                return value

            params = {name: values[name] for name in program.parameters if name in values}
            reading = replace(program.reading, values=params)
            run = Drawn(self.feedback.call_with(fed), reading, mode, {}, pick, True)
            sites = [site for site in run.sites if site.name in writes or (latents and site.role is not Role.MODE)]
            return {site.name: site.value for site in sites} | (found if latents else {})

        return mapped(one, given, "different")


def _draw(site: Site, values: Values, known: Values, found: dict[str, Tensor]) -> Tensor:
    try:
        if not hides_states(site):
            return expanded(site).sample()
        key = site.name + STATES
        states, drawn = draw_series(site, values.get(_HELD + key), known.get(key))
    except NotImplementedError:
        raise IntractableError(
            f"site {site.name!r}: a {type(site.distribution).__name__} cannot be sampled, so the model cannot "
            "be simulated. Give the distribution a `sample` method."
        ) from None
    if states is not None:
        found[key] = states
    return drawn


def _same(before: Tensor, after: Tensor) -> bool:
    """Equal to nine digits of the spread."""
    spread = float(after[0].nan_to_num(0, 0, 0).std(correction=0))
    return torch.allclose(before, after, 1e-14, 1e-9 * spread, equal_nan=True)
