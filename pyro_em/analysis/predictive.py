"""Predictive draws. They cost more than all the other groups together, so large ones are made when first read."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from xarray.backends import BackendArray
from xarray.core import indexing

from ..em.fingerprint import fingerprint
from ..estimate import Estimate
from ..program import Program, isolated
from .groups import entries, fitted_modules
from .observations import as_counts, data_sites, require_simulable
from .simulation import simulate

MOST_AT_ONCE = 250_000  # entries


class Predictive:
    """A data set for each draw of the parameters, with the latents drawn afresh from their priors."""

    def __init__(self, estimate: Estimate, program: Program, params: Mapping[str, Tensor], count: int) -> None:
        self.estimate, self.program, self.params, self.count = estimate, program, params, count
        self.seed = int(torch.randint(2**62, ()))
        self._model: list | None = None

    def arrays(self) -> dict[str, Any]:
        """By site, each of shape (1, draws, ...)."""
        require_simulable(self.program)
        if self.count * entries(data_sites(self.program)) <= MOST_AT_ONCE:
            return self.drawn
        self._model = self._fingerprint()
        examples = self._simulate({name: value[:1] for name, value in self.params.items()})
        return {name: indexing.LazilyIndexedArray(_Later(self, name, example)) for name, example in examples.items()}

    @cached_property
    def drawn(self) -> dict[str, np.ndarray]:
        if self._model is not None and self._fingerprint() != self._model:
            raise RuntimeError(
                "posterior_predictive is simulated when first read, and the model, or a variable that it uses, has "
                "changed since `to_arviz`. Undo the change, or call `.posterior_predictive.load()` before making it."
            )
        return self._simulate(self.params)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        with isolated(self.seed), fitted_modules(self.estimate), torch.no_grad():
            yield

    def _fingerprint(self) -> list:
        with self._scope():
            return fingerprint(Program(self.program.call, self.program.reading))

    def _simulate(self, params: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        with self._scope(), _WholeCounts():
            # With no parameters at all, nothing tells `simulate` how many draws to make.
            runs = [simulate(self.program, params) for _ in range(1 if params else self.count)]
        drawn = runs[0] if len(runs) == 1 else {name: torch.cat([run[name] for run in runs]) for name in runs[0]}
        return {site.name: as_counts(site, drawn[site.name]).numpy()[None] for site in data_sites(self.program)}


class _WholeCounts(TorchFunctionMode):
    """Under `vmap`, `torch.binomial` sizes its result by the counts alone, so they must be batched as well."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.binomial:
            args = (args[0] + torch.zeros_like(args[1]), *args[1:])
        return func(*args, **(kwargs or {}))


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
