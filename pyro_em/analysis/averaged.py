"""The same expectations as in `smoothed`, for Gaussian latents: over joint draws."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..planning import Plan
from ..program import Role, Site
from ..program.drawing import mapped
from ..program.modules import module_mode
from ..program.series import given_states, hides_states
from ..program.statements import peel
from .groups import entries
from .observations import data_sites
from .simulator import BLOCK
from .smoothed import mean_in_full

_FEWEST, _MOST = 8, 1000


class Averaged:
    """The draws are centred on the exact means, so that an expectation is exact where it is linear in the states."""

    def __init__(self, plan: Plan, params: Mapping[str, Tensor]) -> None:
        self.program, self.params, self.posterior = plan.program, params, plan.posterior(params)
        self.marginals = self.posterior.marginals()

    @property
    def covers(self) -> bool:
        kinds = torch.distributions.Normal, torch.distributions.MultivariateNormal
        return bool(self.marginals) and all(isinstance(peel(own, None, 0)[0], kinds) for own in self.marginals.values())

    def _draws(self) -> dict[str, Tensor]:
        draws = self.posterior.draw(min(max(BLOCK // entries(self.program.sites), _FEWEST), _MOST))
        return {
            name: own - own.mean(0) + self.marginals[name].mean.reshape(own.shape[1:]) for name, own in draws.items()
        }

    def _expected(self, read: Callable[[Site], Tensor]) -> dict[str, Tensor]:
        def one(latents: dict[str, Tensor]) -> dict[str, Tensor]:
            run = self.program.run(self.params, latents)
            with run.mode:
                sites = [site for site in run.sites if site.role is Role.OBSERVED and site.name in names]
                return {
                    own.name: read(given_states(own, latents[own.name]) if hides_states(own) else own) for own in sites
                }

        names = {site.name for site in data_sites(self.program)}
        with torch.no_grad(), module_mode(False, self.program.call.model):
            return {name: values.mean(0) for name, values in mapped(one, self._draws()).items()}

    def means(self) -> dict[str, Tensor]:
        """By the model's own sites."""
        return self._expected(mean_in_full)

    def reconstruction(self, frequencies: Tensor) -> float:
        """E log p(x | z), with a weight for each row."""
        found, total, units = (
            self._expected(lambda own: own.weighted_log_prob().expand(own.shape)),
            0.0,
            self.program.units,
        )
        for unit, weights in zip(units, frequencies.split([unit.rows for unit in units]), strict=True):
            for site in (site for site in unit.sites if site.role is Role.OBSERVED and site.name in found):
                rows = found[site.name] if unit.plate is None else found[site.name].movedim(site.axis(unit.plate), 0)
                total += float((rows.reshape(unit.rows, -1).sum(1) * weights).where(weights > 0, 0).sum())
        return total
