"""The observed information of the marginal likelihood, on the directions that the data determine.

Everything is measured in standard errors of the complete data, so no threshold depends on the units of the data.
In those units the observed information has eigenvalues from 0 to 1: the share of the information that is not missing.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .refitting import count_collapsed
from .surface import LOWEST_LOG, Surface, objective_at

_STEP = 0.01  # of the differences
# One standard error costs 0.5 nats where Q is quadratic. Towards a boundary it costs next to nothing, and away a lot.
_QUADRATIC = 0.1, 5.0
_LEAST_SHARE, _FAINTEST = 1e-6, 1e-13  # that is believed as it is, and after a trial
_MANY = 10  # directions, among which an error cannot hide by being symmetric
_MOVED = 5e-3  # an entry takes part in a direction that moves it by this much of its own scale
_NEAR = 0.05  # a gradient from which Newton's method can be trusted


@dataclass(frozen=True)
class Information:
    """The inverse of the observed information is Σ direction directionᵀ / information."""

    surface: Surface
    directions: Tensor  # (count, coordinates), each one complete-data standard error long
    information: Tensor  # along each
    boundary: dict[str, Tensor]  # for each entry of each free parameter
    unidentified: dict[str, Tensor]

    @property
    def root(self) -> Tensor:
        """Directions that are each one standard error long."""
        return self.directions * self.information.rsqrt()[:, None]


def observed_information(surface: Surface, unit: float = 1.0) -> Information:
    """Hold what is on a boundary, set aside what is flat, and difference the gradient. One row weighs `unit`."""
    complete = surface.complete_information(surface.centre) / unit
    slope = surface.gradient(surface.centre[None])[0]
    axes = torch.diag(torch.where(complete.diagonal() > 1e-280, complete.diagonal().rsqrt(), 0))
    regular = _is_quadratic(surface, axes, slope, unit)
    edge = _matter(surface, ~regular, unit)
    edge |= _pinned_by_a_floor(surface, edge, complete.diagonal() * unit) | surface.vanished
    regular &= ~edge

    axes = axes[regular]
    values, vectors = torch.linalg.eigh(axes @ complete @ axes.T)
    turned = vectors.T @ axes
    directions = turned * torch.where(values > 1e-14, values.rsqrt(), 0)[:, None]
    curved = _is_quadratic(surface, directions, slope, unit)
    directions = directions[curved]
    shares, vectors, noise = _shares(surface, directions, slope, unit)
    directions, known = vectors.T @ directions, shares > _LEAST_SHARE + 5 * noise
    supposed = shares.maximum(noise)
    apart = (shares > 5 * noise) | ((~known).sum() == 1)  # noise would mix several faint directions
    if (faint := ~known & apart & (supposed > _FAINTEST) & (supposed < 10 * _LEAST_SHARE)).any():
        shares[faint] = supposed[faint] * _borne_out(surface, directions[faint] * supposed[faint, None].rsqrt(), unit)
        known |= faint & (shares > 0)

    boundary = _entries_of(surface, edge)
    loose = _moved(surface, turned[~curved], axes) | _moved(surface, directions[~known], directions)
    idle = _entries_of(surface, ~regular & ~edge)
    unidentified = {name: (flags | idle[name]) & ~boundary[name] for name, flags in surface.by_name(loose).items()}
    return Information(surface, directions[known], shares[known] * unit, boundary, unidentified)


def _is_quadratic(surface: Surface, steps: Tensor, slope: Tensor, unit: float) -> Tensor:
    both = torch.cat([steps, -steps])
    values = surface.complete(torch.cat([surface.centre[None], surface.centre + both]))
    cost = (values[0] + both @ slope - values[1:]) / unit
    return ((cost > _QUADRATIC[0]) & (cost < _QUADRATIC[1])).view(2, len(steps)).all(0)


def _borne_out(surface: Surface, errors: Tensor, unit: float) -> Tensor:
    """The objective's own curvature along supposed standard errors; 0 where it is no parabola, as along a ridge.

    A real share can be tiny: the mean of a mixed model with precise groups would be known well if their effects were.
    """
    steps = torch.tensor([0.1, -0.1, 0.3, -0.3], dtype=errors.dtype)[:, None]
    points = torch.cat([surface.centre[None], surface.centre + (steps[..., None] * errors).flatten(0, 1)])
    try:
        values = objective_at(surface.plan, surface.packing.unpack(points))
    except torch.linalg.LinAlgError:  # the model's own Cholesky, far along a ridge
        return errors.new_zeros(len(errors))
    costs = (values[0] - values[1:]).view(4, -1) / (0.5 * steps**2 * unit)
    near, far = costs.view(2, 2, -1).mean(1)
    return torch.where((near > 0.01) & ((far / near - 1).abs() < 0.05), near, 0)


def _matter(surface: Surface, chosen: Tensor, unit: float) -> Tensor:
    """Which of these coordinates would change Q if moved far enough: those on a boundary, not those unused."""
    points = [surface.centre.masked_fill(torch.diag(chosen)[chosen], value) for value in (0.5, LOWEST_LOG)]
    values = surface.complete(torch.cat([surface.centre[None], *points]))
    unused = ((values[1:] - values[0]).abs() < 1e-3 * unit).view(2, len(points[0])).all(0)
    return chosen.masked_scatter(chosen, ~unused)


def _pinned_by_a_floor(surface: Surface, edge: Tensor, diagonal: Tensor) -> Tensor:
    """Coordinates whose precision is an artefact of the floor, as that of a collapsed component's mean is."""
    if not count_collapsed(surface.plan, surface.params):
        return edge
    wider = surface.complete_information(surface.centre + 0.5 * edge).diagonal()
    return wider < 0.7 * diagonal


def _differences(surface: Surface, centre: Tensor, directions: Tensor, unit: float) -> Tensor:
    """Minus the Hessian along the directions, by central differences; by the five-point rule if those are too rough."""

    def central(step: float) -> Tensor:
        slopes = surface.gradient(centre + step * torch.cat([directions, -directions])) @ directions.T
        return (slopes[len(directions) :] - slopes[: len(directions)]) / (2 * step * unit)

    near = central(_STEP)
    # The error of a difference is not symmetric. It must be far below the least eigenvalue.
    margin = 1e4 * (near - near.T).norm(dim=0).max() + 1e-3
    fine = len(near) >= _MANY and not torch.linalg.cholesky_ex(near - margin * torch.eye(len(near))).info
    return near if fine else (4 * near - central(2 * _STEP)) / 3


def _shares(surface: Surface, directions: Tensor, slope: Tensor, unit: float) -> tuple[Tensor, Tensor, Tensor]:
    """The eigenvalues of the observed information, its eigenvectors, and the error of each eigenvalue."""
    if not len(directions):
        return slope[:0], directions[:, :0], slope[:0]
    centre = surface.centre
    for _ in range(3):
        matrix = _differences(surface, centre, directions, unit)
        shares, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
        gradient = vectors.T @ directions @ slope / unit
        # Beside a curved ridge, the ridge itself seems curved, by about the gradient. So step onto it and look again.
        firm = shares > 3 * gradient.norm()
        if firm.all() or not 0.1 * _LEAST_SHARE < gradient[firm].norm() < _NEAR:
            break
        centre = centre + torch.where(firm, gradient / shares, 0) @ vectors.T @ directions
        slope = surface.gradient(centre[None])[0]
    return shares, vectors, ((matrix - matrix.T) @ vectors).norm(dim=0)


def _moved(surface: Surface, some: Tensor, every: Tensor) -> Tensor:
    """The entries that change along `some` directions. A spare one, such as a softmax's shift, changes none."""
    return surface.slopes(some).norm(dim=0) > _MOVED * surface.slopes(every).norm(dim=0)


def _entries_of(surface: Surface, chosen: Tensor) -> dict[str, Tensor]:
    """The entries that stand for these coordinates. Constants, such as a triangle's zeros, stand for none."""
    generic = torch.rand(2, len(chosen), dtype=surface.centre.dtype, generator=torch.Generator().manual_seed(0))
    first, second = surface.entries(generic)
    varies, found = surface.by_name(first != second), {}
    for (name, shape), flags in zip(surface.packing.shapes.items(), chosen.split(surface.packing.sizes), strict=True):
        flags, value = flags.view(shape), surface.params[name]
        if shape != value.shape:
            flags = flags.any(-1)[(..., *[None] * (value.dim() - len(shape) + 1))]
        elif surface.is_matrix(name):
            flags = flags.tril() | flags.tril().mT
        found[name] = flags & varies[name]
    return found
