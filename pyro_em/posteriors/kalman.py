"""The E-step for Gaussian chains: every term becomes lines of a least-squares problem, which the kernel sweeps."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels import kalman
from ..program import Plate, Site, Timeline
from .affine import Affine, Resolved
from .blocks import integral_of
from .elimination import with_infinity
from .guesses import guessed, principal
from .slots import Slots, Timed
from .smoothed import Smoothed
from .terms import KERNEL_SECONDS, Factor, Forms, Sums, Term

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Filtered(NamedTuple):
    """One start's pass forward; see `kernels.kalman`."""

    roots: np.ndarray
    which: np.ndarray
    targets: np.ndarray
    terms: np.ndarray  # with all constants


class _Laid:
    """A term's entries, as items of the steps."""

    def __init__(self, slots: Slots, timed: Timed) -> None:
        self.term, self.axes = timed.term, timed.axes
        self.extent = [self.term.shape[axis] for axis in timed.axes]
        self.others = [size for axis, size in enumerate(self.term.shape) if axis not in timed.axes]
        columns, count = slots.columns(timed, self.extent, slots.slots), math.prod(self.extent)
        self.present = columns < count
        self.columns = None if torch.equal(columns, torch.arange(count)) else columns * self.present
        self.steps = torch.full((count + 1,), -1).index_copy_(0, columns, torch.arange(len(columns)))[:count]
        sizes = [size if axis in timed.axes else 1 for axis, size in enumerate(self.term.shape)]
        order = sorted(range(len(self.axes)), key=self.axes.__getitem__)
        self.kept = (self.steps >= 0).view(self.extent).permute(order).reshape(sizes)

    def by_step(self, tensor: Tensor, own: int) -> Tensor:
        """From (starts, *shape, *own) to (starts, steps or 1, items, *own)."""
        tensor = tensor.movedim([1 + axis for axis in self.axes], list(range(1, 1 + len(self.axes))))
        varies, tail = max(tensor.shape[1 : 1 + len(self.axes)]) > 1, tensor.shape[tensor.dim() - own :]
        tensor = tensor.expand(len(tensor), *(self.extent if varies else [1] * len(self.axes)), *self.others, *tail)
        tensor = tensor.reshape(len(tensor), -1, math.prod(self.others), *tail)
        return tensor.index_select(1, self.columns) if varies and self.columns is not None else tensor

    def by_entry(self, values: Tensor) -> Tensor:
        """From (starts, steps or 1, *own) to (starts, *shape, *own). A step that is left out gets some other's."""
        if values.shape[1] > 1 and self.columns is not None:
            values = values.index_select(1, self.steps.clamp(min=0))
        extent = self.extent if values.shape[1] > 1 else [1] * len(self.axes)
        values = values.reshape(len(values), *extent, *[1] * len(self.others), *values.shape[2:])
        return values.movedim(list(range(1, 1 + len(self.axes))), [1 + axis for axis in self.axes])


class Kalman(Slots):
    """The window holds each latent at all its lags, those that no later step needs first."""

    description = "the Kalman filter and smoother"
    all_in_kernel = True
    others = ()  # as for `Gaussian`: it has no discrete latents
    noise: torch.Generator | None = None  # see `Affine.resolve`

    def __init__(
        self, timeline: Timeline, timed: Sequence[Timed], plate: Plate | None, weights: Tensor | None, ends: Tensor
    ) -> None:
        super().__init__(timeline, timed, plate, ends)
        self.weights = None if weights is None else weights[self.row_of]
        leaving = [own.lags[-1] for own in timeline.variables if not own.carried]
        staying = {
            lag: lag if own.carried else older
            for own in timeline.variables
            for lag, older in zip(own.lags, own.lags[1:], strict=False)
        }
        sizes = [integral_of(lag).size for lag in (*leaving, *staying)]
        self.size = sum(sizes)
        self.dims: dict[Site, Tensor] = dict(
            zip((*leaving, *staying), torch.arange(self.size).split(sizes), strict=True)
        )
        self.carry = torch.cat([torch.arange(0), *(self.dims[older] for older in staying.values())]).numpy()
        self.laid = [_Laid(self, each) for each in timed]
        self.affine = {
            laid: torch.cat([self.dims[lag] for lag in laid.term.integrals])
            for laid in self.laid
            if laid.term.integrals
        }

        firsts = torch.zeros(len(self.slots), dtype=torch.bool).index_fill_(0, torch.from_numpy(self.edges[:-1]), True)
        self.unused = self._unused(firsts)
        weights_by_line = []
        for laid in self.affine:
            term = laid.term
            assert isinstance(term, Affine) and term.columns is not None
            own = laid.by_step(term.weights, 0)[0] * laid.present[:, None]
            weights_by_line.append(own.repeat_interleave(term.columns.shape[-1], 1))
        self.unit_lines = torch.eye(self.size, dtype=torch.float64)[self.unused.any(0)]
        self.scales = torch.cat([*weights_by_line, self.unused[:, self.unused.any(0)].double()], 1).sqrt().numpy()
        self.repeats = np.append(False, (self.scales[1:] == self.scales[:-1]).all(1)) & ~firsts.numpy()
        self.constants = _HALF_LOG_2PI * (self.size - len(self.carry) * ~firsts - self.unused.sum(1)).double()

    def _unused(self, firsts: Tensor) -> Tensor:
        """For each step, the entries that come into the window but are no latent's. They get a standard prior."""
        unused = torch.zeros(len(self.slots), self.size, dtype=torch.bool)
        for own in self.timeline.variables:
            for lag in () if own.carried else own.lags[1 + own.starts_early :]:
                unused[:, self.dims[lag]] = firsts[:, None]
            if (absent := own.absent()) is not None:
                unused[:, self.dims[own.lags[0]]] = absent[self.slots // self.timeline.width, None]
        return unused

    @property
    def seconds(self) -> float:
        return 4 * KERNEL_SECONDS * self.scales.size * self.size**2 + sum(term.seconds for term in self.terms) / 8

    def describe(self, term: Term) -> str:
        return "Kalman kernel" if term.integrals else term.description

    def reweighted(self, weights: Tensor) -> "Kalman":
        return Kalman(self.timeline, self.timed, self.plate, weights, self.ends)

    def jittered(self, noise: torch.Generator) -> "Kalman":
        """The engine on observations that are moved at random in each pass."""
        other = copy.copy(self)
        other.noise = noise
        return other

    def forward(self, forms: Forms) -> tuple[list[Resolved], list[Filtered]]:
        """Filter, for each start."""
        resolved = [laid.term.resolve(forms, self.noise) for laid in self.affine]  # type: ignore[attr-defined]
        constants, steps = self.constants[None], len(self.slots)
        found = dict(zip(self.affine, resolved, strict=True))
        for laid in self.laid:
            own = laid.term.weighted(found[laid].constant) if laid in found else laid.term.entries(forms)  # type: ignore[attr-defined]
            constants = constants + torch.where(laid.present, laid.by_step(own, 0).sum(2), 0)
        gradients = [laid.by_step(own.gradient, 2).flatten(2, 3) for laid, own in found.items()]
        starts = max(len(constants), *(len(own.residual) for own in resolved))
        slopes = torch.zeros(
            starts, max(own.shape[1] for own in gradients), *self.scales.shape[1:], self.size, dtype=torch.float64
        )
        residuals, first = slopes.new_zeros(starts, *self.scales.shape), 0
        for (laid, dims), own, gradient in zip(self.affine.items(), resolved, gradients, strict=True):
            lines, first = slice(first, first + gradient.shape[2]), first + gradient.shape[2]
            slopes[:, :, lines, dims] = gradient
            residuals[:, :, lines] = laid.by_step(own.residual, 1).flatten(2)
        slopes[:, :, first:] = self.unit_lines
        passes = []
        for own, residual, constant in zip(
            slopes.numpy(), residuals.numpy(), constants.expand(starts, -1).numpy(), strict=True
        ):
            repeats = (
                self.repeats if len(own) == 1 else self.repeats & np.append(False, (own[1:] == own[:-1]).all((1, 2)))
            )
            done = Filtered(
                np.empty((steps, self.size, self.size)),
                np.empty(steps, np.int64),
                np.empty((steps, self.size)),
                np.empty(steps),
            )
            scratch = np.zeros((self.size + 2, self.size + self.scales.shape[1]))
            kalman.filter_forward(own, residual, self.scales, repeats, self.edges, self.carry, *done, scratch)
            np.add(done.terms, constant, out=done.terms)
            passes.append(done)
        return resolved, passes

    def means(self, done: Filtered, noise: np.ndarray | float = 0.0) -> np.ndarray:
        """The smoothed mean of each window, or with unit noise a joint draw."""
        means = done.targets + noise
        kalman.smooth_means(done.roots, done.which, self.edges, self.carry, means)
        return means

    def covariances(self, done: Filtered) -> tuple[Tensor, Tensor]:
        """The distinct smoothed covariances, and each step's place among them."""
        table, places = np.empty_like(done.roots), np.empty_like(done.which)
        count = kalman.smooth_covariances(done.roots, done.which, self.edges, self.carry, table, places)
        return torch.from_numpy(table[:count]), torch.from_numpy(places)

    def _by_series(self, passes: Sequence[Filtered]) -> np.ndarray:
        return np.stack([np.add.reduceat(done.terms, self.edges[:-1]) for done in passes])

    def pointwise(self, forms: Forms) -> Tensor:
        return with_infinity(self.by_row(self._by_series(self.forward(forms)[1])))

    def expect(self, forms: Forms, extra: Sequence[Factor] = ()) -> Sums:
        """A factor in `extra` asks for guesses in the place of the posterior, to start from."""
        if extra:
            resolved = [laid.term.without_gaps().resolve(forms) for laid in self.affine]  # type: ignore[attr-defined]
            mean = self._guess(len(extra[0].log_density))
            spreads = [
                (0.01 * torch.eye(self.size, dtype=torch.float64)[None], torch.zeros(len(self.slots), dtype=torch.long))
            ]
            likelihood = mean.new_zeros(len(mean), len(self.ends))
        else:
            resolved, passes = self.forward(forms)
            mean, spreads = (
                torch.from_numpy(np.stack(list(map(self.means, passes)))),
                list(map(self.covariances, passes)),
            )
            likelihood = torch.from_numpy(self._by_series(passes))
        by_step = None if self.weights is None else self.weights.repeat_interleave(self.ends)
        parts, found = [], dict(zip(self.affine, resolved, strict=True))
        for laid in self.laid:
            own = laid.present.double() if by_step is None else laid.present * by_step
            whole = by_step is None and bool((laid.steps >= 0).all())
            weights = laid.by_entry(own.new_ones(1, 1)) if whole else laid.by_entry(own[None]) * laid.kept
            if laid not in found:
                parts += (
                    [laid.term.summed(weights.expand(len(mean), *laid.term.shape), forms)] if laid.term.cells else []
                )
                continue
            dims, term = self.affine[laid], laid.term
            assert isinstance(term, Affine)
            shapes = term.kept, term.weights.shape[1:], *(slope.shape[1:] for slope in found[laid].slopes)
            tables = [(table[:, dims[:, None], dims], places) for table, places in spreads]
            if all(shape[axis] == 1 for shape in shapes for axis in laid.axes):  # only their mean matters
                share = own / own.sum().clamp(min=1e-300)
                covariance = torch.stack(
                    [torch.tensordot(at.bincount(share, len(table)), table, 1)[None] for table, at in tables]
                )
            else:
                covariance = torch.stack([table[at] for table, at in tables])
            parts.append(term.moments(found[laid], weights, laid.by_entry(mean[..., dims]), laid.by_entry(covariance)))
        total = likelihood.sum(1) if self.weights is None else likelihood @ self.weights
        # A line with a tiny scale is the difference of large numbers.
        largest = sum(own.gradient.abs().amax((-2, -1)).mean() for own in resolved if own.gradient is not None)
        size = self.scales.size + len(self.slots) * float((largest * mean.abs().mean()).nan_to_num(0, 0)) / 10
        return Sums(with_infinity(total), parts, 1e-14 * size * (1 if by_step is None else float(by_step.mean())))

    def _guess(self, starts: int) -> Tensor:
        observed = [laid for laid in self.affine if not laid.term.is_prior and 4 * laid.present.sum() > len(self.slots)]  # type: ignore[attr-defined]
        features = [principal(laid.term, laid.axes) for laid in observed]  # type: ignore[arg-type]
        features = [
            own if laid.columns is None else own[laid.columns] for own, laid in zip(features, observed, strict=True)
        ]
        sizes = [len(self.dims[own.lags[0]]) for own in self.timeline.variables]
        mean = torch.zeros(starts, len(self.slots), self.size, dtype=torch.float64)
        for own, values in zip(
            self.timeline.variables, guessed(features, starts, len(self.slots), sum(sizes)).split(sizes, 2), strict=True
        ):
            for lag, stand_in in enumerate(own.lags[: 1 if own.carried else None]):
                mean[..., self.dims[stand_in]] = values.roll(lag, 1)
        return mean

    @cached_property
    def whole(self) -> "Kalman":
        """The chain with every step, observed or not."""
        return (
            self
            if torch.equal(self.all_ends, self.ends)
            else Kalman(self.timeline, self.timed, self.plate, None, self.all_ends)
        )

    def posterior(self, forms: Forms) -> Smoothed:
        return Smoothed(self.whole, self.whole.forward(forms)[1])
