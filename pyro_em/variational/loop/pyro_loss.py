"""One of Pyro's own losses as the objective, run by Pyro's SVI on the real model and guide."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.infer import SVI, RenyiELBO, TraceEnum_ELBO, config_enumerate
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ...errors import DataError, IntractableError
from ...planning.priors import Priors
from ...program import Bound, Call, Role
from ...program.scope import plates_indexed_by
from ..elbo.batches import Batch
from ..elbo.pair import Pair
from .objective import Objective


@dataclass(eq=False)
class PyroLoss(Objective):
    """The loss is taken on the batch as it is, and scaled up afterwards: a scale inside would temper an
    importance-weighted bound. The priors of the parameters stay outside it, to follow the same rule as under EM."""

    loss: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_usable(self.pair, self.loss, self.frequencies)
        self.loss = _uncompiled(self.loss)
        self._outside = [site for site in self.pair.program.priors if site.name not in self.pair.spread]
        self._priors = Priors(self.pair.program, self._outside)

    def gradients(self, *rows: Tensor) -> list[Tensor]:
        batch = self.batcher(*rows)
        for leaf in self.leaves:
            leaf.grad = None
        with self._svi(batch, self.prior_weight) as svi:
            bound = -float(torch.as_tensor(svi.loss_and_grads(svi.model, svi.guide)).detach()) * self.inflation(batch)
        log_prior = self.prior_at()
        if log_prior.requires_grad:
            (-log_prior / self.inflation(batch)).backward()
        slopes = (torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in self.leaves)
        return [torch.tensor(bound), log_prior.detach(), *(-self.inflation(batch) * slope for slope in slopes)]

    def estimate(self, batch: Batch) -> float:
        with torch.no_grad(), self._svi(batch, None) as svi:
            return -svi.evaluate_loss() * self.inflation(batch) + float(self.prior_at())

    def prior_at(self) -> Tensor:
        return self._priors({name: value[None] for name, value in self.weights.values().items()})[0]

    @contextmanager
    def _svi(self, batch: Batch, prior_weight: Tensor | None) -> Iterator[SVI]:
        pair = self.pair
        assert pair.proposal.call is not None
        model = self._runnable(batch.call, _Scales(self, batch, batch.inflation, prior_weight))
        inflation = 1.0 if pair.proposal.owner is None else batch.inflation
        guide = self._runnable(pair.proposal.call(batch, True), _Scales(self, batch, inflation, prior_weight))
        model = config_enumerate(model) if any(not site.hidden for site in pair.grid.left) else model

        def indices(name: str, size: int, _: int | None) -> Tensor:
            return batch.call.subsamples.get(name, torch.arange(size))

        # The pair has been checked already, and a loss that is not finite is dealt with by the caller.
        with pyro.validation_enabled(False), plates_indexed_by(indices), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Encountered (NaN|[+-]inf)")
            yield SVI(model, guide, pyro.optim.SGD({}), self.loss)

    def _runnable(self, call: Call, scales: Messenger) -> Callable[[], None]:
        def run() -> None:
            pyro.param("marker", torch.zeros(()))  # Pyro skips the backward pass of a trace that shows no parameter
            values = {name: value for name, value in self.weights.values().items() if name not in self.pair.spread}
            with pyro.poutine.block(hide=[site.name for site in self._outside] or [""]), scales:
                Bound(lambda: call.model(*call.args, **call.kwargs), values)()

        return run


class _Scales(Messenger):
    """Scales each site so that the loss is the batch's share of the whole."""

    def __init__(self, owner: PyroLoss, batch: Batch, inflation: float, prior_weight: Tensor | None) -> None:
        super().__init__()
        self.layout, self.inflation, self.prior_weight = owner.pair.layout, inflation, prior_weight
        self.share = 1 / owner.inflation(batch)
        self.frequencies = owner.frequencies_of(batch)

    def _pyro_sample(self, msg: dict) -> None:
        plate, known = self.layout.plate, self.layout.sites.get((msg["name"], False))
        frames = {frame.name for frame in msg["cond_indep_stack"]}
        if plate is not None and (plate in known.plates if known else plate.name in frames):
            scale: Any = 1 / self.inflation
            if self.frequencies is not None:
                scale = scale * self.frequencies.reshape(-1, *[1] * (-1 - plate.dim))
        else:
            scale = self.share
        if self.prior_weight is not None and not msg["is_observed"]:
            scale = scale * float(self.prior_weight)
        msg["scale"] = msg["scale"] * scale


def _uncompiled(loss: Any) -> Any:
    """The plain form of a `Jit` loss, whose one trace would keep the first batch and the first values for ever."""
    kind = type(loss)
    if kind.__module__.startswith("pyro.") and kind.__name__.startswith("Jit"):
        loss = copy.copy(loss)
        loss.__class__ = kind.__mro__[1]
    return loss


def _require_usable(pair: Pair, loss: Any, frequencies: Tensor | None) -> None:
    if not (isinstance(loss, pyro.infer.ELBO) or (callable(loss) and not isinstance(loss, type))):
        raise TypeError(f"loss={loss!r} is not one of Pyro's losses, such as pyro.infer.Trace_ELBO()")
    if frequencies is not None and (isinstance(loss, RenyiELBO) or pair.layout.plate is None):
        raise ValueError(f"`weights` would change what {type(loss).__name__} bounds. Repeat the rows, or drop `loss`.")
    for site in pair.program.sites:
        if site.present is not None and not (site.split and site.role is Role.SUMMED):
            raise DataError(site.name, "Pyro's losses cannot leave missing values out. Mask them, or drop `loss`.")
    for site in pair.grid.left:
        if not site.hidden and not isinstance(loss, TraceEnum_ELBO):
            raise IntractableError(
                f"site {site.name!r} is not in the guide, and {type(loss).__name__} cannot sum it out. "
                "Draw it in the guide, use TraceEnum_ELBO, or drop `loss`."
            )
