"""Borrow Python's, Pyro's and torch's global state for a while, and give it back."""

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pyro
import torch
from pyro.poutine import runtime
from pyro.poutine.markov_messenger import MarkovMessenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make new tensors of this type."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@contextmanager
def isolated(seed: int | None = None) -> Iterator[None]:
    """An empty param store, float64, gradients on, and a random stream that the caller's does not feel.

    With no seed, the stream continues from the caller's, so `pyro.set_rng_seed` still decides the result.
    """
    with (
        pyro.get_param_store().scope(),
        default_dtype(torch.float64),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def unhandled() -> Iterator[None]:
    """Hide the caller's effect handlers and open plates, so that a model can be read from inside a guide."""
    stack, dims = runtime._PYRO_STACK, runtime._DIM_ALLOCATOR._stack
    saved = stack[:], dims[:]
    del stack[:], dims[:]
    try:
        yield
    finally:
        stack[:], dims[:] = saved


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause Python's cycle collector, which would walk the whole heap again and again as a loop's sites pile up."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def unvalidated() -> AbstractContextManager:
    """Let torch's distributions score anything. It is far quicker than `pyro.validation_enabled`."""
    return _replaced(torch.distributions.Distribution, "_validate_args", False)


@contextmanager
def plates_indexed_by(choose: Callable[[str, int, int | None], Tensor]) -> Iterator[None]:
    """Let `choose(name, size, subsample_size)` give the indices of each plate for which the model gives none.

    A handler cannot do this: Pyro refuses indices whose number differs from the model's `subsample_size`.
    """

    def subsample(
        name: str, size: int | None = None, subsample_size: int | None = None, given: Any = None, *_: Any
    ) -> tuple[int, int, Any]:
        if size is None:
            return -1, -1, None
        size = int(size)
        if size == 0:
            choose(name, 0, None)
            return 1, 1, torch.zeros(1, dtype=torch.long)  # so that the run goes on, to a site that can be named
        indices = choose(name, size, subsample_size) if given is None else given
        return size, len(indices), indices

    with _replaced(SubsampleMessenger, "_subsample", staticmethod(subsample)):
        yield


@contextmanager
def whole_statements() -> Iterator[None]:
    """Keep a statement with `obs_mask` as one site, marked in `infer`, where Pyro would make three."""

    def observe(name: str, fn: Any, obs: Any, obs_mask: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return pyro.sample(name, fn, *args, obs=obs, infer={"obs_mask": obs_mask}, **kwargs)

    with _replaced(pyro.primitives, "_masked_observe", observe):
        yield


def unscoped_loops() -> AbstractContextManager:
    """Spare `pyro.markov` the lists of sites that it keeps for Pyro's own enumeration."""
    return _replaced(MarkovMessenger, "_pyro_sample", None)


@contextmanager
def open_chains() -> Iterator[None]:
    """Let each `GaussianHMM` keep its five arguments, as `parts`."""
    kind = pyro.distributions.GaussianHMM
    make, expand = kind.__init__, kind.expand

    def made(self: Any, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        self.parts = tuple(inspect.signature(make).bind(self, *args, **kwargs).arguments.values())[1:6]

    def expanded(self: Any, *args: Any, **kwargs: Any) -> Any:
        new = expand(self, *args, **kwargs)
        new.parts = getattr(self, "parts", None)
        return new

    with _replaced(kind, "__init__", made), _replaced(kind, "expand", expanded):
        yield
