"""The log prior, with the rule for priors that have no finite mode."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from ..families.base import concentrations
from ..program import Program, Replay, Role, Site


def log_prior_of(site: Site) -> Tensor:
    """A prior's or a penalty's part of the objective, entry by entry.

    A Dirichlet, Beta or Gamma with a concentration below 1 is unbounded at the edge. Its mode is taken in log
    coordinates, which adds the logarithm of each coordinate: every concentration then acts as a pseudo-count.
    """
    result = site.weighted_log_prob()
    jacobian = log_jacobian(site.distribution, site.value) if site.role is Role.MODE else None
    return result if jacobian is None else result + jacobian * site.scale * (1 if site.mask is None else site.mask)


def log_jacobian(prior: Any, value: Tensor) -> Tensor | None:
    """What the rule adds to `prior.log_prob(value)`; None for a prior with a finite mode."""
    if not isinstance(prior, td.Dirichlet | td.Beta | td.Gamma):
        return None
    with torch._C.DisableTorchFunction():
        own = prior._dirichlet.concentration if isinstance(prior, td.Beta) else prior.concentration  # type: ignore[attr-defined]
        if torch.equal(concentrations(prior), own):
            return None
    if isinstance(prior, td.Beta):
        return value.log() + (-value).log1p()
    return value.log().sum(-1) if isinstance(prior, td.Dirichlet) else value.log()


class Priors:
    """The sum of some sites' parts of the objective, replayed."""

    def __init__(self, program: Program, sites: list[Site]) -> None:
        totals = [program.recorded(lambda site=site: log_prior_of(site).expand(site.shape).sum()) for site in sites]  # type: ignore[misc]
        self.replay = Replay(totals)

    def __call__(self, params: Mapping[str, Tensor]) -> Tensor:
        """For parameters with a first dimension of starts: shape (starts,) or (1,)."""
        return sum(self.replay.over([params]), torch.zeros(1, dtype=torch.float64))
