"""What each site of a chain says about the path, as residuals: numbers that it wants to be near 0, or near a target."""

from contextlib import suppress
from typing import Any

import torch
from pyro.distributions import Unit
from torch import Tensor
from torch import distributions as td
from torch.distributions.utils import lazy_property

from ...program import Site, inputs_of
from ...program.statements import append_dims
from ...program.templates import Irregular
from .path import PATH, Path, Thread

_LOCATED = td.Normal | td.StudentT | td.Laplace | td.Cauchy | td.LogNormal | td.MultivariateNormal


class Residuals:
    """For a location family, the value's distance from the location in units of the scale. For any other latent, its
    unconstrained distance from its mean. For any other observation, the unconstrained arguments that the path moves.
    """

    def __init__(self, path: Path, thread: Thread) -> None:
        self.thread, distribution = thread, thread.site.distribution
        moved = [name for name in distribution.arg_constraints if _moves(path, distribution, name)]
        located = isinstance(distribution, _LOCATED)
        self.distance = thread.is_latent or (located and "loc" in moved)
        self.arguments = [] if thread.is_latent else [name for name in moved if not (located and name == "loc")]
        self.transform = td.biject_to(path.supports[thread.members[0].name]) if thread.is_latent else None
        # Whether its residuals serve as they are, before any encoder has weighed them.
        self.self_contained = self.distance and not self.arguments

    def __call__(self, site: Site, free: Tensor) -> Tensor:
        """Shape (members, places, residuals), and 0 for what is missing."""
        distribution, parts = site.distribution, []
        if self.distance:
            parts.append(_whitened(site) if isinstance(distribution, _LOCATED) else self._from_mean(site))
        for name in self.arguments:
            constraint = distribution.arg_constraints[name]
            argument = td.transform_to(constraint).inv(getattr(distribution, name))
            parts.append(argument[(None,) * (len(site.shape) + constraint.event_dim - argument.dim())])
        if not parts:  # as for a `pyro.factor`: the encoder then speaks of the latents themselves
            counts = self._counted(site, torch.ones([1] * len(site.shape))).amax(-1, keepdim=True)
            return counts * free[self.thread.columns]
        return torch.cat([self._counted(site, part) for part in parts], -1)

    def _counted(self, site: Site, part: Tensor) -> Tensor:
        extra = part.dim() - len(site.shape)
        for mask in () if self.thread.is_latent else (site.mask, site.seen):
            part = part if mask is None else torch.where(append_dims(mask, extra), part, 0.0)
        scaled = isinstance(site.scale, Tensor) or site.scale != 1
        return self.thread.arranged(part * append_dims(site.scale, extra) ** 0.5 if scaled else part)

    def _from_mean(self, site: Site) -> Tensor:
        assert self.transform is not None
        try:
            mean, spread = site.distribution.mean, site.distribution.stddev
        except NotImplementedError:
            raise Irregular from None
        centre = self.transform.inv(mean)
        slope = self.transform.log_abs_det_jacobian(centre, mean).exp()
        return _in_full(site, (self.transform.inv(site.value) - centre) * (slope / spread).nan_to_num(1.0, 1.0))


def _whitened(site: Site) -> Tensor:
    distribution = site.distribution
    distance = (site.value.log() if isinstance(distribution, td.LogNormal) else site.value) - distribution.loc
    if not isinstance(distribution, td.MultivariateNormal):
        return _in_full(site, distance / distribution.scale)
    tril, identity = distribution._unbroadcasted_scale_tril, torch.eye(distance.shape[-1])
    if site.present is not None:  # the coordinates that are left have their own covariance
        both = site.present[..., None] & site.present[..., None, :]
        tril = torch.linalg.cholesky_ex(torch.where(both, tril @ tril.mT, identity))[0]
        distance = torch.where(site.present, distance, 0.0)
    return _in_full(site, (torch.linalg.solve_triangular(tril, identity, upper=False) * distance[..., None, :]).sum(-1))


def _in_full(site: Site, tensor: Tensor) -> Tensor:
    return tensor.expand(*site.shape, *site.distribution.event_shape)


def _moves(path: Path, distribution: Any, name: str) -> bool:
    """Whether this is an argument that the distribution was given, is continuous, and depends on the path."""
    derived = name not in vars(distribution) and isinstance(getattr(type(distribution), name, None), lazy_property)
    if not derived and not isinstance(distribution, Unit):
        with suppress(NotImplementedError, AttributeError):
            td.transform_to(distribution.arg_constraints[name])
            return PATH in inputs_of(path.recording.recorded(lambda: getattr(distribution, name)))
    return False
