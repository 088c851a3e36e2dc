"""The exact posterior of a Gaussian chain at one value of the parameters."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..families.forms import times
from ..program import Site
from .conditional import Conditional, marginal, shapes_of
from .listed import Chooser

if TYPE_CHECKING:
    from .kalman import Filtered, Kalman


class Smoothed:
    """`Beliefs`, by the model's own sites."""

    def __init__(self, engine: "Kalman", passes: Sequence["Filtered"]) -> None:
        self.engine, self.passes, self.timeline = engine, passes, engine.timeline

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """By slot, the windows' means and their places in a table of covariances; and that table."""
        engine, done = self.engine, self.passes[0]
        table, places = engine.covariances(done)
        return engine.by_slot(engine.means(done)), engine.by_slot(places.numpy()), table

    def _distributions(self, mean: Tensor, places: Tensor, table: Tensor) -> dict[str, Any]:
        found = {}
        for variable in self.timeline.variables:
            dims = self.engine.dims[variable.lags[0]]
            own, at = table[:, dims[:, None], dims], variable.unrolled(places)
            for site, part in variable.unrolled(mean[..., dims]).items():
                found[site.name] = marginal(site, part.reshape(-1, len(dims)), own[at[site].flatten()])
        return found

    def log_marginals(self) -> dict[Site, Tensor]:
        return {}

    def marginals(self) -> dict[str, Any]:
        return self._distributions(*self._moments)

    def filtered(self) -> dict[str, Any]:
        engine, done = self.engine, self.passes[0]
        used, places = np.unique(done.which, return_inverse=True)
        roots, unit = torch.from_numpy(done.roots[used]), torch.eye(engine.size, dtype=torch.float64)
        inverse = torch.linalg.solve_triangular(roots, unit, upper=True)
        mean = times(inverse[places], torch.from_numpy(done.targets))
        return self._distributions(engine.by_slot(mean.numpy()), engine.by_slot(places), inverse @ inverse.mT)

    def one_step_ahead(self) -> Tensor:
        """log p(a step's observations | the earlier ones), of shape (starts, steps, *plates)."""
        return torch.stack([self.engine.by_slot(done.terms) for done in self.passes])

    def certainty(self) -> Tensor:
        return self.engine.by_row(np.zeros(len(self.engine.ends)))

    def _values(self, windows: Tensor) -> dict[Site, Tensor]:
        """From (draws, steps, *plates, window)."""
        return {
            site: part.reshape((len(windows), *sum(shapes_of(site), ())))
            for variable in self.timeline.variables
            for site, part in variable.unrolled(windows[..., self.engine.dims[variable.lags[0]]], 1).items()
        }

    def best(self) -> dict[str, Tensor]:
        mean = self.engine.by_slot(self.engine.means(self.passes[0]))
        return {site.name: value[0] for site, value in self._values(mean[None]).items()}

    def draw(self, count: int) -> dict[str, Tensor]:
        engine, done = self.engine, self.passes[0]
        noise = torch.randn(count, *done.targets.shape, dtype=torch.float64).numpy()
        drawn = torch.stack([engine.by_slot(engine.means(done, own)) for own in noise])
        return {site.name: value for site, value in self._values(drawn).items()}

    def walk(self, choose: Chooser) -> dict[Site, Tensor]:
        """Forwards in time, each latent given the window so far. The states inside a `GaussianHMM` are simply drawn."""
        engine, timeline = self.engine, self.timeline
        if any(variable.starts_early for variable in timeline.variables):
            drawn = self.draw(1)
            return {site: drawn[site.name][0] for variable in timeline.variables for site, _ in variable.members}
        mean, places, table = self._moments
        variables = sorted(timeline.variables, key=lambda variable: not variable.carried)
        new = torch.cat([engine.dims[variable.lags[0]] for variable in variables])
        order = torch.cat([torch.tensor([dim for dim in range(engine.size) if dim not in new], dtype=torch.long), new])
        position, firsts = order.argsort(), set(timeline.firsts.tolist())
        mean = mean.reshape(timeline.steps, 1, timeline.width, -1)[..., order]
        trils = torch.linalg.cholesky_ex(table[:, order[:, None], order]).L
        members: dict[int | slice, list[tuple[Site, Tensor]]] = {}
        for variable in variables:
            index = torch.arange(timeline.width)[:, None] * engine.size + position[engine.dims[variable.lags[0]]]
            for site, step in variable.members:
                members.setdefault(step, []).append((site, index))
        known = mean[0]
        for step in range(timeline.steps):
            before, known = known, mean[step].expand(len(known), -1, -1).clone()
            if step not in firsts:
                known[..., position[engine.carry]] = before[..., position[engine.size - len(engine.carry) :]]
            for site, index in members.get(step, ()):
                conditional = Conditional(site, known, mean[step], trils[places[step].flatten()], index)
                known = conditional.filled(choose(site, conditional))
        return {}
