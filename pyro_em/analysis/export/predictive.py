"""Predictive draws. They cost more than all the other groups together, so large ones are made when first read."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xarray.backends import BackendArray
from xarray.core import indexing

from ...em.fingerprint import fingerprint
from ...estimate import Estimate
from ...program import Program, isolated
from ..feedback import Feedback
from ..observations import as_counts, entries, require_simulable
from ..simulation.simulator import Simulator
from ..stacking import stack_tracks

MOST_AT_ONCE = 250_000  # entries


class Predictive:
    """A data set for each draw of the parameters, with the latents drawn afresh from their priors."""

    def __init__(self, estimate: Estimate, feedback: Feedback, params: Mapping[str, Tensor], count: int) -> None:
        self.estimate, self.program, self.params, self.count = estimate, feedback.program, params, count
        self.simulator, self.tracks, self.sites = Simulator(self.program, feedback), feedback.tracks, feedback.sites
        self.seed = int(torch.randint(2**62, ()))
        self._model: list | None = None

    def arrays(self) -> dict[str, Any]:
        """By site or track, each of shape (1, draws, ...)."""
        require_simulable(self.program)
        if self.count * entries(self.sites) <= MOST_AT_ONCE:
            return self.drawn
        self._model = self._fingerprint()
        examples = self._simulate({name: value[:1] for name, value in self.params.items()}, 1)
        return {name: indexing.LazilyIndexedArray(_Later(self, name, example)) for name, example in examples.items()}

    @cached_property
    def drawn(self) -> dict[str, np.ndarray]:
        if self._model is not None and self._fingerprint() != self._model:
            raise RuntimeError(
                "posterior_predictive is simulated when first read, and the model, or a variable that it uses, has "
                "changed since `to_arviz`. Undo the change, or call `.posterior_predictive.load()` before making it."
            )
        return self._simulate(self.params, self.count)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        with isolated(self.seed), self.estimate.modules(), torch.no_grad():
            yield

    def _fingerprint(self) -> list:
        with self._scope():
            return fingerprint(Program(self.program.call, self.program.reading))

    def _simulate(self, params: Mapping[str, Tensor], count: int) -> dict[str, np.ndarray]:
        with self._scope():
            drawn = self.simulator.data(params, count)
        drawn = stack_tracks(
            self.tracks, {site.name: as_counts(site, drawn[site.name]) for site in self.sites}, 1, math.nan
        )
        return {name: value.numpy()[None] for name, value in drawn.items()}


class _Later(BackendArray):
    def __init__(self, source: Predictive, name: str, example: np.ndarray) -> None:
        self.source, self.name = source, name
        self.shape, self.dtype = (1, source.count, *example.shape[2:]), example.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, self.source.drawn[self.name].__getitem__
        )

    def __reduce__(self) -> tuple:
        """A copy or a pickle holds the numbers, not the model."""
        return indexing.NumpyIndexingAdapter, (self.source.drawn[self.name],)
