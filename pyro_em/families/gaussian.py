"""Gaussian families: scalar, multivariate, and linear in covariates."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td

from . import maps
from .base import CHOLESKY, EMPTY, POSITIVE, REAL, VECTOR, Argument, Domain, Family, Layout, Tables, Tie, concentrations
from .forms import TINY, Form, Moments, Quadratic, times

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
_MOST_ROUNDS = 50
_CLEAR = 1e-4  # a Cholesky pivot above this shows that no direction is lost in rounding


class _Gaussian(Family):
    quadratic = has_floor = True

    def sharpness(self, tables: Tables, form: Form, floor: Tensor | None) -> Tensor | None:
        assert isinstance(form, Quadratic) and floor is not None
        return torch.linalg.vector_norm(form.root * floor.unsqueeze(-2), dim=(-2, -1))


def _with_scale(
    locate: Callable[[Tensor], tuple[Tensor, Tensor]], weight: Tensor, scale: Tensor, layout: Layout
) -> tuple[Tensor, Tensor]:
    """Alternate `locate`, which gives the location and the squared residuals for a scale, with the best scale."""
    assert layout.floor is not None
    tie = layout.ties["scale"]
    for _ in range(_MOST_ROUNDS):
        location, squares = locate(scale)
        squares, count = tie.sums(squares, weight)
        estimate = (squares / count).clamp(min=0).sqrt().clamp(min=layout.floor[..., -1])
        previous, scale = scale, tie.settle(estimate, count, scale)
        if not layout.alternate or torch.allclose(scale, previous, 1e-10, 0):
            break
    return location, scale


class Normal(_Gaussian):
    types: ClassVar[tuple[str, ...]] = ("Normal",)
    domains: ClassVar[dict[str, Domain]] = {"loc": REAL, "scale": POSITIVE}

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return value[..., None]

    def form(self, tables: Tables) -> Quadratic:
        root = tables["scale"].reciprocal()
        return Quadratic(root.log() - _LOG_ROOT_2PI, root[..., None, None], (tables["loc"] * root)[..., None])

    def estimate(self, statistics: Moments, tables: Tables, layout: Layout) -> Tables:
        weight, mean, scatter = statistics.weight, statistics.mean[..., 0], statistics.scatter[..., 0, 0]
        tie = layout.ties["loc"]

        def locate(scale: Tensor) -> tuple[Tensor, Tensor]:
            if tie.entry is None and tie.prior is None:
                loc = tie.settle(mean, weight, tables["loc"])
            else:
                precision = weight / scale.square()
                total, precision = tie.sums(precision * mean, precision)
                loc = tie.settle(total / precision, precision * scale.square(), tables["loc"])
            return loc, scatter + weight * (mean - loc).square()

        loc, scale = _with_scale(locate, weight, tables["scale"], layout)
        return {"loc": loc, "scale": scale}

    def pseudo_data(self, argument: str, chain: maps.Chain, prior: Any) -> tuple[Tensor, Tensor] | None:
        if argument != "scale":
            conjugate = isinstance(prior, td.Normal) and not chain
            return (prior.loc / prior.scale.square(), prior.scale**-2) if conjugate else None
        if isinstance(prior, dist.InverseGamma | td.InverseGamma) and chain == (maps.Map("power", 0.5),):
            return 2 * prior.rate, 2 * prior.concentration + 2
        if isinstance(prior, td.Gamma) and chain == (maps.Map("power", -0.5),):
            return 2 * prior.rate, 2 * concentrations(prior) - 2
        return None

    def units(self, spread: Tensor, responses: int) -> Tables:
        return {"loc": spread[..., 0]}


class LogNormal(Normal):
    types = ("LogNormal",)

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return value.log()[..., None]

    def base(self, value: Tensor, *given: Tensor) -> Tensor | None:
        return -value.log()


class Regression(Normal):
    """A Normal whose location is `coef` · covariates. T(x) is the covariates, then the response."""

    types = ()
    domains: ClassVar[dict[str, Domain]] = {"coef": VECTOR, "scale": POSITIVE}

    def form(self, tables: Tables) -> Quadratic:
        root = _residual(tables["coef"]) / tables["scale"][..., None]
        return Quadratic(-tables["scale"].log() - _LOG_ROOT_2PI, root[..., None, :], torch.zeros_like(root[..., :1]))

    def estimate(self, statistics: Moments, tables: Tables, layout: Layout) -> Tables:
        rows = _rows_like(statistics)

        def locate(scale: Tensor) -> tuple[Tensor, Tensor]:
            coef = _least_squares(rows / scale[..., None, None], tables["coef"], layout.ties["coef"])
            return coef, times(rows, _residual(coef)).square().sum(-1)

        coef, scale = _with_scale(locate, statistics.weight, tables["scale"], layout)
        return {"coef": coef, "scale": scale}

    def units(self, spread: Tensor, responses: int) -> Tables:
        return {"coef": spread[..., -1:] / spread[..., :-1]}


def _rows_like(statistics: Moments) -> Tensor:
    """A few made-up rows with the data's second moments: least squares on them does not square the condition number."""
    mean = statistics.weight.sqrt()[..., None] * statistics.mean
    rows = torch.cat([square_root(statistics.scatter), mean[..., None, :]], -2)
    return rows * (statistics.weight > EMPTY)[..., None, None]


def _residual(coef: Tensor) -> Tensor:
    return torch.cat([-coef, coef.new_ones(*coef.shape[:-1], 1)], -1)


def square_root(scatter: Tensor) -> Tensor:
    """B with BᵀB = scatter. Directions at the level of rounding are dropped."""
    size = scatter.diagonal(0, -2, -1).clamp(min=0).sqrt()[..., None, :]
    correlation = (scatter / size / size.mT).nan_to_num(0, 0, 0)
    tril, failed = torch.linalg.cholesky_ex(correlation + torch.diag_embed(size[..., 0, :] == 0))
    if not failed.any() and tril.diagonal(0, -2, -1).min() > _CLEAR:
        return tril.mT * size
    values, vectors = torch.linalg.eigh(correlation)
    return torch.where(values > 1e-13, values, 0).sqrt()[..., None] * vectors.mT * size


def _least_squares(rows: Tensor, coef: Tensor, tie: Tie) -> Tensor:
    """The smallest change to `coef` that minimises the residuals, over all the cells that share its entries."""
    design, residuals = rows[..., :-1], times(rows, _residual(coef))
    if tie.prior is not None:
        root = (tie.prior[1] / tie.pool(torch.ones_like(coef))).sqrt()
        design = torch.cat([design, torch.diag_embed(root)], -2)
        residuals = torch.cat([residuals, root * (tie.prior[0] / tie.prior[1].clamp(min=TINY) - coef)], -1)
    if tie.held is not None:
        design = design * ~tie.held[:, None, :]
    if tie.entry is not None:
        choice = torch.nn.functional.one_hot(tie.entry).view(*coef.shape[1:], -1).to(coef.dtype)
        design, residuals = (design @ choice).flatten(1, 2), residuals.flatten(1)
    length = design.square().sum(-2).sqrt()
    length = torch.where(length > 0, length, torch.inf)
    design, residuals = (design / length[..., None, :]).nan_to_num(), residuals.nan_to_num()[..., None]
    tril, failed = torch.linalg.cholesky_ex(design.mT @ design + torch.diag_embed(length.isinf()))
    if not failed.any() and tril.diagonal(0, -2, -1).min() > 100 * _CLEAR:
        change = torch.cholesky_solve(design.mT @ residuals, tril)[..., 0] / length
    else:
        change = torch.linalg.lstsq(design, residuals, 1e-12, driver="gelsd").solution[..., 0] / length
    return coef + (change if tie.entry is None else change[:, tie.entry].view(coef.shape))


class MultivariateNormal(_Gaussian):
    types: ClassVar[tuple[str, ...]] = ("MultivariateNormal",)
    domains: ClassVar[dict[str, Domain]] = {"loc": VECTOR, "tril": CHOLESKY}

    def read(self, distribution: Any) -> dict[str, Argument]:
        matrix = next(name for name in vars(distribution) if name in MATRICES)
        return {"loc": Argument(distribution.loc), "tril": Argument(getattr(distribution, matrix), (), matrix)}

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return value

    def form(self, tables: Tables) -> Quadratic:
        tril = tables["tril"]
        root = _inverse(tril)
        constant = -tril.diagonal(0, -2, -1).log().sum(-1) - tril.shape[-1] * _LOG_ROOT_2PI
        return Quadratic(constant, root, times(root, tables["loc"]))

    def estimate(self, statistics: Moments, tables: Tables, layout: Layout) -> Tables:
        tie, weight, mean = layout.ties["loc"], statistics.weight[..., None], statistics.mean
        if tie.entry is not None:
            total, weight = tie.sums(weight * mean, weight.expand(mean.shape))
            mean = total / weight
        loc = tie.settle(mean, weight, tables["loc"])

        return {"loc": loc, "tril": _best_tril(statistics.about(loc), statistics.weight, tables["tril"], layout)}

    def units(self, spread: Tensor, responses: int) -> Tables:
        return {"loc": spread, "tril": spread[..., None]}


class MultipleRegression(MultivariateNormal):
    """A MultivariateNormal whose location is `coef` · covariates. `coef` is (responses, covariates), flattened."""

    types = ()
    domains: ClassVar[dict[str, Domain]] = {"coef": VECTOR, "tril": CHOLESKY}

    def form(self, tables: Tables) -> Quadratic:
        tril = tables["tril"]
        constant, root, target = super().form({"loc": torch.zeros_like(tril[..., 0]), "tril": tril})
        return Quadratic(
            constant, torch.cat([-root @ tables["coef"].unflatten(-1, (tril.shape[-1], -1)), root], -1), target
        )

    def estimate(self, statistics: Moments, tables: Tables, layout: Layout) -> Tables:
        # All the responses have the same covariates, so the best coefficients do not depend on the covariance.
        rows, tie, (cells, size) = _rows_like(statistics), layout.ties["coef"], tables["tril"].shape[1:3]
        design, responses = rows[..., :-size], rows[..., -size:]
        each = torch.cat([design[:, :, None].expand(-1, -1, size, -1, -1), responses.mT[..., None]], -1).flatten(1, 2)
        tie = Tie(tie.entry, None if tie.held is None else tie.held.view(cells * size, -1))
        coef = _least_squares(each, tables["coef"].reshape(len(rows), cells * size, -1), tie).view(
            len(rows), cells, size, -1
        )
        residuals = responses - design @ coef.mT
        return {
            "coef": coef.flatten(2),
            "tril": _best_tril(residuals.mT @ residuals, statistics.weight, tables["tril"], layout),
        }

    def units(self, spread: Tensor, responses: int) -> Tables:
        own = spread[..., -responses:, None]
        return {"coef": (own / spread[..., None, :-responses]).flatten(-2), "tril": own}


def _best_tril(scatter: Tensor, weight: Tensor, current: Tensor, layout: Layout) -> Tensor:
    assert layout.floor is not None
    tie, weight = layout.ties["tril"], weight[..., None, None]
    if tie.entry is not None:
        scatter, weight = tie.sums(scatter, weight.expand(scatter.shape))
    floor = layout.floor[..., -scatter.shape[-1] :]
    return tie.settle(_floored_cholesky(scatter / weight.clamp(min=TINY), floor), weight, current)


class LowRankMultivariateNormal(MultivariateNormal):
    """A factor model: its covariance is not a table, but the statistics are the same."""

    types = ("LowRankMultivariateNormal",)

    def read(self, distribution: Any) -> dict[str, Argument]:
        factor, diagonal = distribution.cov_factor, distribution.cov_diag
        covariance = factor @ factor.mT + torch.diag_embed(diagonal)
        return {"loc": Argument(distribution.loc), "tril": Argument(covariance, (), "covariance_matrix")}


def _floored_cholesky(covariance: Tensor, floor: Tensor) -> Tensor:
    """The Cholesky factor of the likeliest covariance that is at least diag(floor²)."""
    tril = torch.linalg.cholesky_ex(covariance).L
    low = torch.linalg.cholesky_ex(covariance - torch.diag_embed(floor.square())).info > 0
    if low.any():
        floor = floor.expand(covariance.shape[:-1])[low][..., None]
        values, vectors = torch.linalg.eigh((covariance[low] / floor / floor.mT).nan_to_num(0, 0, 0))
        root = floor * vectors * values.clamp(min=1).sqrt()[..., None, :]
        tril[low] = CHOLESKY.unchart(torch.linalg.qr(root.mT, mode="r").R.mT)
    return tril


def _cholesky(matrix: Tensor) -> Tensor:
    tril, failed = torch.linalg.cholesky_ex(matrix)
    return tril.masked_fill(failed[..., None, None] > 0, math.nan)


def _inverse(tril: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(tril, torch.eye(tril.shape[-1], dtype=tril.dtype), upper=False)


def _square(root: Tensor) -> Tensor:
    product = root @ root.mT
    return (product + product.mT) / 2


# For each way of giving a matrix: to a Cholesky factor of the covariance, back, and from its diagonal to deviations.
MATRICES: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor], maps.Chain]] = {
    "scale_tril": (torch.tril, torch.tril, ()),
    "covariance_matrix": (_cholesky, _square, (maps.Map("power", 0.5),)),
    "precision_matrix": (
        lambda matrix: _inverse(_cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT),
        lambda tril: _square(_inverse(tril).mT),
        (maps.Map("power", -0.5),),
    ),
}
