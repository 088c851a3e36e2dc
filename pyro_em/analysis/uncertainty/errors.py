"""Standard errors in constrained space: from the observed information, or the sandwich."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ...errors import IntractableError
from ...estimate import Estimate
from ...planning import Packing, Plan
from ...program import Program, isolated
from ...program.sites import base_constraint
from ..weighting import are_frequencies, cluster_codes, is_lone_series, row_weights, scaled_site
from .information import Information, observed_information
from .refitting import climb_from, params_of
from .surface import Surface, objective_at

MOST_COORDINATES = 3000  # the information is a dense matrix
_SCORE_STEP = 0.01
_LEAST_SPREAD = 0.01  # of the error by the observed information
MOST_SCORES = 50_000_000  # held at once: 400 MB


@dataclass(frozen=True)
class Errors:
    """Standard errors by parameter, and the flags that explain each NaN among them. A fixed parameter has 0."""

    kind: str  # "observed" or "sandwich"
    standard_errors: dict[str, Tensor]
    boundary: dict[str, Tensor]
    unidentified: dict[str, Tensor]


def network_weights(program: Program) -> set[str]:
    """The parameters that belong to an `nn.Module`. Modules with no matrix of weights among them are no network."""
    own = {name: item for name, item in program.parameters.items() if isinstance(item.leaf, torch.nn.Parameter)}
    matrices = (item.value.dim() > 1 and base_constraint(item.constraint) is constraints.real for item in own.values())
    return set(own) if any(matrices) else set()


def listed(flags: Mapping[str, Tensor], most: int | None = None) -> str:
    """The flagged entries, by name and position."""
    names = [name + (str(at) if at else "") for name, some in flags.items() for at in some.nonzero().tolist()]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if most and len(names) > most else "")


class Uncertainty:
    """The curvature of the objective at a fit's maximum, worked out once."""

    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate

    @cached_property
    def weights(self) -> Tensor:
        return row_weights(self.estimate)

    @cached_property
    def never_has_errors(self) -> str | None:
        """Why no fit of this model by this method could have a measure of uncertainty."""
        estimate, program = self.estimate, self.estimate.program
        if estimate.inference != "em" and network_weights(program) & program.free.keys():
            return "the model has network weights, whose curvature is no measure of uncertainty"
        if estimate.plan is None:
            return "the model has no exact likelihood to take the curvature of"
        return None if program.free else "the model has no free parameters"

    @cached_property
    def obstacle(self) -> str | None:
        """Why the parameters have no measure of uncertainty, if they have none."""
        if self.never_has_errors:
            return self.never_has_errors
        if (size := Packing(self.estimate.program.free).size) > MOST_COORDINATES:
            return f"the model has {size} free entries, and the limit is {MOST_COORDINATES}; hold some with `fixed=`"
        if self.shortfall > 2 + size / 2:  # the estimate is then further out than a typical draw
            return (
                f"the estimate is {self.shortfall:.3g} nats below the nearest maximum of the likelihood; "
                'refit with inference="em" and init= this fit'
            )
        return None

    @property
    def plan(self) -> Plan:
        assert self.estimate.plan is not None
        return self.estimate.plan

    @cached_property
    def maximum(self) -> dict[str, Tensor]:
        """The estimate; after SVI, which stops near a maximum and not at it, the maximum that EM reaches from there."""
        if self.estimate.inference == "em":
            return self.estimate.params
        with isolated(0):
            return self.estimate.params | params_of(self.plan, climb_from(self.plan, self.estimate.params))

    @cached_property
    def shortfall(self) -> float:
        """How far the estimate is below that maximum, in nats."""
        if self.estimate.inference == "em":
            return 0.0
        both = {name: torch.stack([self.maximum[name], value]) for name, value in self.estimate.params.items()}
        with isolated(0):
            return -float(objective_at(self.plan, both).diff())

    @cached_property
    def information(self) -> Information:
        if self.obstacle:
            raise IntractableError(f"this fit has no standard errors: {self.obstacle}")
        with torch.inference_mode(False), isolated(0):  # or every gradient would be 0
            return observed_information(Surface(self.plan, self.maximum), self._unit)

    @property
    def _unit(self) -> float:
        """What one row weighs."""
        return 1.0 if are_frequencies(self.weights) else float(self.weights[self.weights > 0].mean())

    def kind(self, kind: str | None, clusters: Any) -> str:
        """The kind of errors asked for, or the one that suits the weights and clusters."""
        if kind not in (None, "observed", "sandwich"):
            raise ValueError(f"kind={kind!r} is not 'observed' or 'sandwich'")
        if kind == "observed" and clusters is not None:
            raise ValueError("the observed information takes the rows as independent; use kind='sandwich' for clusters")
        return kind or ("observed" if clusters is None and are_frequencies(self.weights) else "sandwich")

    def root(self, kind: str, clusters: Any = None) -> Tensor:
        """R, of shape (count, coordinates), for which RᵀR is the covariance of the unconstrained estimate."""
        if kind == "observed":
            return self.information.root
        surface, weights = self.information.surface, self.weights
        with isolated(0):
            if is_lone_series(self.plan):  # the scores of its one-step-ahead terms are uncorrelated
                weights = weights.mean() * (surface.pointwise(surface.centre[None])[0].abs() > 1e-10)
            codes = None if clusters is None else cluster_codes(clusters, len(weights))
            return _sandwich(self.information, weights, codes)

    def errors(self, kind: str | None = None, clusters: Any = None) -> Errors:
        """By the delta method."""
        kind, params = self.kind(kind, clusters), self.estimate.params
        flags = [{name: torch.zeros_like(value, dtype=torch.bool) for name, value in params.items()} for _ in range(2)]
        found = Errors(kind, {name: torch.zeros_like(value) for name, value in params.items()}, *flags)
        if not self.estimate.program.free:
            return found
        information = self.information
        for name, error in self.spreads(self.root(kind, clusters)).items():
            found.boundary[name] |= information.boundary[name]
            found.unidentified[name] |= information.unidentified[name]
            found.standard_errors[name] = error.masked_fill(found.boundary[name] | found.unidentified[name], math.nan)
        return found

    def spreads(self, root: Tensor) -> dict[str, Tensor]:
        """The deviation of each constrained entry under the covariance with this root."""
        surface = self.information.surface
        with torch.inference_mode(False):
            return surface.by_name(surface.slopes(root.clone()).norm(dim=0))

    def cautions(self, held: str = "", loose: str = "", spreads: Mapping[str, Tensor] | None = None) -> list[str]:
        """Warnings: of the fit, of each kind of flagged entry given a consequence, and of `spreads` that vanish."""
        if not self.estimate.program.free:
            return []
        outcome, notes = self.estimate.outcome, []
        if held and (names := listed(self.information.boundary, 6)):
            notes.append(f"on a boundary, and so {held}: {names}")
        if loose and (names := listed(self.information.unidentified, 6)):
            notes.append(f"not identified by the data, and so {loose}: {names}")
        if spreads and (names := listed(self._vanishing(spreads), 6)):
            notes.append(
                "next to no spread between the rows or clusters, as when a single one decides the estimate, and so "
                f"far too certain by the sandwich or the bootstrap: {names}"
            )
        if name := scaled_site(self.estimate.program):
            notes.append(
                f"site {name!r} is under `poutine.scale`. The observed information takes a scaled row for that many "
                "rows, but the sandwich, the bootstrap and `az.loo` take it for one. Pass `weights=` to `fit` instead."
            )
        if self.estimate.inference == "em" and not outcome.converged:
            notes.append(
                f"the curvature measures uncertainty only at a maximum, and this fit is not converged: {outcome.status}"
            )
        return notes

    def _vanishing(self, spreads: Mapping[str, Tensor]) -> dict[str, Tensor]:
        information = self.information
        return {
            name: (spreads[name] < _LEAST_SPREAD * self._unit**0.5 * error)
            & ~(information.boundary[name] | information.unidentified[name])
            for name, error in self.spreads(information.root).items()
        }


def _sandwich(information: Information, weights: Tensor, clusters: Tensor | None) -> Tensor:
    """The root of H⁻¹ (Σ score scoreᵀ) H⁻¹, where the sum is over independent units."""
    surface, directions = information.surface, information.directions
    if not len(directions):
        return directions
    used = weights > 0
    counts, factors = weights[used], weights[used]
    if clusters is None and are_frequencies(weights):
        factors = torch.ones_like(counts)
    else:
        clusters = None if clusters is None else clusters[used].unique(return_inverse=True)[1]
        counts = weights.new_ones(len(counts) if clusters is None else int(clusters.max()) + 1)
    if (units := float(counts.sum())) < 2:
        raise ValueError("sandwich errors need at least two independent rows; use kind='observed'")

    # Independent scores may be pooled under random signs: the sum of their squares keeps its expectation.
    pools = min(len(counts), MOST_SCORES // len(directions))
    places, sizes = torch.arange(len(counts)), (counts * units / (units - 1)).sqrt()
    if pools < len(counts):
        places, sizes = torch.randperm(len(counts)) % pools, sizes * (2 * torch.randint(2, sizes.shape) - 1)
    scores = weights.new_zeros(len(directions), pools)
    for line, step in zip(scores, _SCORE_STEP * directions, strict=True):
        up, down = surface.pointwise(surface.centre + torch.stack([step, -step]))[:, used]
        score = factors * (up - down) / (2 * _SCORE_STEP)
        score = score if clusters is None else torch.bincount(clusters, score)
        score -= score @ counts / units  # under a prior, the likelihood's scores do not sum to zero
        line.index_add_(0, places, score * sizes)
    values, vectors = torch.linalg.eigh(scores @ scores.T)
    return values.clamp(min=0).sqrt()[:, None] * vectors.T @ (directions / information.information[:, None])
