"""The E-step for Gaussian chains: every term becomes lines of a least-squares problem, which the kernel sweeps."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from ..kernels import kalman, threads
from ..program import Plate, Site, Timeline
from .affine import Affine, Resolved
from .blocks import integral_of
from .elimination import with_infinity
from .guesses import guessed, principal, standardised
from .laid import Laid
from .slots import Slots, Timed
from .smoothed import Smoothed
from .terms import KERNEL_SECONDS, Factor, Forms, Part, Sums, Term

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_WORK_FOR_A_THREAD = 100_000
Spreads = tuple[Tensor, Tensor]
Result = TypeVar("Result")


class Filtered(NamedTuple):
    """One start's pass forward; see `kernels.kalman`."""

    roots: np.ndarray
    which: np.ndarray
    targets: np.ndarray
    terms: np.ndarray  # with all constants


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
        by_step = None if self.weights is None else self.weights.repeat_interleave(self.ends)
        self._mean_weight = 1.0 if by_step is None else float(by_step.mean())
        self.laid: list[Laid] = [Laid(self, each, by_step) for each in timed]
        self.affine: dict[Laid[Affine], Tensor] = {
            laid: torch.cat([self.dims[lag] for lag in laid.term.integrals])
            for laid in self.laid
            if laid.term.integrals
        }

        firsts = torch.zeros(len(self.slots), dtype=torch.bool).index_fill_(0, torch.from_numpy(self.edges[:-1]), True)
        self.unused = self._unused(firsts)
        weights_by_line = []
        for laid in self.affine:
            term = laid.term
            assert term.columns is not None
            own = laid.by_step(term.weights, 0)[0] * laid.present[:, None]
            weights_by_line.append(own.repeat_interleave(term.columns.shape[-1], 1))
        self.unit_lines = np.eye(self.size)[self.unused.any(0).numpy()]
        self.scales = torch.cat([*weights_by_line, self.unused[:, self.unused.any(0)].double()], 1).sqrt().numpy()
        self.repeats = np.append(False, (self.scales[1:] == self.scales[:-1]).all(1)) & ~firsts.numpy()
        self.constants = _HALF_LOG_2PI * (self.size - len(self.carry) * ~firsts - self.unused.sum(1)).double().numpy()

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
        resolved = [laid.term.resolve(forms, self.noise) for laid in self.affine]
        found, steps = dict(zip(self.affine, resolved, strict=True)), len(self.slots)
        constants = self.constants[None]
        for laid in self.laid:
            entries = laid.term.weighted(found[laid].constant) if laid in found else laid.term.entries(forms)
            sums = laid.by_step(entries, 0).numpy().sum(2)
            constants = constants + (sums if laid.everywhere else np.where(laid.present.numpy(), sums, 0))
        gradients = [laid.by_step(cast(Tensor, own.gradient), 2).flatten(2, 3).numpy() for laid, own in found.items()]
        starts = max(len(constants), *(len(own.residual) for own in resolved))
        slopes = np.zeros((starts, max(own.shape[1] for own in gradients), *self.scales.shape[1:], self.size))
        residuals, first = np.zeros((starts, *self.scales.shape)), 0
        for (laid, dims), own, gradient in zip(self.affine.items(), resolved, gradients, strict=True):
            lines, first = slice(first, first + gradient.shape[2]), first + gradient.shape[2]
            slopes[:, :, lines, dims.numpy()] = gradient
            residuals[:, :, lines] = laid.by_step(own.residual, 1).flatten(2).numpy()
        slopes[:, :, first:] = self.unit_lines
        constants = np.broadcast_to(constants, (starts, steps))
        return resolved, self._each(self._filter, list(zip(slopes, residuals, constants, strict=True)))

    def _each(self, work: Callable[..., Result], starts: Sequence[tuple]) -> list[Result]:
        """The starts share the threads, since one series cannot."""
        parts = min(threads.available(), len(starts), 1 + self.scales.size * self.size // _WORK_FOR_A_THREAD)
        done = threads.in_parts(lambda first, last: [work(*own) for own in starts[first:last]], len(starts), parts)
        return [own for some in done for own in some]

    def _filter(self, slopes: np.ndarray, residuals: np.ndarray, constants: np.ndarray) -> Filtered:
        steps, size, repeats = len(residuals), self.size, self.repeats
        if len(slopes) > 1:
            repeats = repeats & np.append(False, (slopes[1:] == slopes[:-1]).all((1, 2)))
        done = Filtered(
            np.empty((steps, size, size)), np.empty(steps, np.int64), np.empty((steps, size)), np.empty(steps)
        )
        scratch = np.zeros((size + 2, size + self.scales.shape[1]))
        kalman.filter_forward(slopes, residuals, self.scales, repeats, self.edges, self.carry, *done, scratch)
        np.add(done.terms, constants, out=done.terms)
        return done

    def means(self, done: Filtered, noise: np.ndarray | float = 0.0) -> np.ndarray:
        """The smoothed mean of each window, or with unit noise a joint draw."""
        means = done.targets + noise
        kalman.smooth_means(done.roots, done.which, self.edges, self.carry, means)
        return means

    def covariances(self, done: Filtered) -> Spreads:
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
            resolved = [laid.term.without_gaps().resolve(forms) for laid in self.affine]
            units = self._units()
            mean = (self._guess(len(extra[0].log_density)) * units).numpy()
            spreads: list[Spreads] = [
                ((0.1 * units).square().diag()[None], torch.zeros(len(self.slots), dtype=torch.long))
            ]
            likelihood = torch.zeros(len(mean), len(self.ends), dtype=torch.float64)
        else:
            resolved, passes = self.forward(forms)
            smoothed = self._each(lambda done: (self.means(done), self.covariances(done)), [(done,) for done in passes])
            mean, spreads = np.stack([own for own, _ in smoothed]), [own for _, own in smoothed]
            likelihood = torch.from_numpy(self._by_series(passes))
        found = dict(zip(self.affine, resolved, strict=True))
        parts = [self._moments(laid, own, mean, spreads) for laid, own in found.items()]
        for laid in self.laid:
            if laid not in found and laid.term.cells:
                parts.append(laid.term.summed(laid.weights.expand(len(mean), *laid.term.shape), forms))
        total = likelihood.sum(1) if self.weights is None else likelihood @ self.weights
        # A line with a tiny scale is the difference of large numbers.
        gradients = (own.gradient.numpy() for own in resolved if own.gradient is not None)
        largest = sum(float(np.abs(gradient).max((-2, -1)).mean()) for gradient in gradients)
        largest *= float(np.abs(mean[:, :: math.ceil(len(self.slots) / 4096)]).mean())
        size = self.scales.size + len(self.slots) * (largest if math.isfinite(largest) else 0) / 10
        return Sums(with_infinity(total), parts, 1e-14 * size * self._mean_weight)

    def _moments(self, laid: Laid[Affine], resolved: Resolved, mean: np.ndarray, spreads: Sequence[Spreads]) -> Part:
        dims, term = self.affine[laid].numpy(), laid.term
        assert term.cells is not None
        if term.cells.constant:
            return term.cells.nothing(len(mean))
        shapes = term.kept, term.weights.shape[1:], *(slope.shape[1:] for slope in resolved.slopes)
        tables = [(table.numpy()[:, dims[:, None], dims], places.numpy()) for table, places in spreads]
        if all(shape[axis] == 1 for shape in shapes for axis in laid.axes):  # only their mean matters
            own = [np.einsum("n,nij", np.bincount(at, laid.shares, len(table)), table)[None] for table, at in tables]
        else:
            own = [table[at] for table, at in tables]
        moments = (laid.by_entry(torch.from_numpy(part)) for part in (mean.take(dims, 2), np.stack(own)))
        return term.moments(resolved, laid.weights, *moments)

    def _units(self) -> Tensor:
        """The size of each state: that of the data where its slope is known, as a level's is, and otherwise 1."""
        slopes = torch.zeros(self.size, dtype=torch.float64)
        for laid, dims in self.affine.items():
            if not laid.term.is_prior:
                slopes[dims] = slopes[dims].maximum(standardised(laid.term)[2].abs().flatten(0, -2).amax(0))
        for own in self.timeline.variables:
            lags = torch.stack([self.dims[lag] for lag in own.lags])
            slopes[lags] = slopes[lags].amax(0)
        return torch.where(slopes > 0, 1 / slopes, 1)

    def _guess(self, starts: int) -> Tensor:
        observed = [laid for laid in self.affine if not laid.term.is_prior and 4 * laid.present.sum() > len(self.slots)]
        features = [principal(laid.term, laid.axes) for laid in observed]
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
