"""The ELBO of a pair and its gradient, with Pyro's handlers out of the loop."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..elbo.batches import Batch, Batcher
from ..elbo.grid import added
from ..elbo.pair import Pair
from ..elbo.terms import Terms, Total
from ..guides.amortized import weight_name
from ..replay.capture import Captured
from .weights import Weights

# The weight of the pull towards the exact posterior.
CORRECTION = 0.1
TABLE = weight_name("table")


@dataclass(eq=False)
class Objective(ABC):
    """What is climbed, on the scale of the whole data."""

    pair: Pair
    batcher: Batcher
    weights: Weights
    moving: Sequence[str]  # the leaves whose gradient is wanted
    frequencies: Tensor | None = None  # of the rows
    prior_weight: Tensor | None = None  # multiplies the prior term in the gradient, and may change in place

    def __post_init__(self) -> None:
        self.leaves = [self.weights.leaves[name] for name in self.moving]
        self.rows = self.pair.layout.rows if self.frequencies is None else int(self.frequencies.count_nonzero())

    @abstractmethod
    def gradients(self, *rows: Tensor) -> Sequence[Tensor]:
        """On some rows, or all: the bound, the log prior, then the gradient of their sum for each leaf that moves."""

    @abstractmethod
    def estimate(self, batch: Batch) -> float:
        """The bound plus the log prior, from one batch."""

    def notice_changes(self) -> None:  # noqa: B027
        """Look again at the user's callables, which a callback may have changed."""

    def inflation(self, batch: Batch) -> float:
        """What a batch's rows are multiplied by to stand for all."""
        return 1.0 if batch.rows is None else self.rows / len(batch.rows)

    def frequencies_of(self, batch: Batch) -> Tensor | None:
        return self.frequencies if self.frequencies is None or batch.rows is None else self.frequencies[batch.rows]


class Elbo(Objective):
    """Reparameterised where it can be, with listed states summed and KL terms in closed form where they exist."""

    def __post_init__(self) -> None:
        super().__post_init__()
        pair = self.pair
        # The ELBO has no gradient where q is sure of a wrong state. A pull to the exact posterior frees such rows, and
        # costs nothing with a guide that can reach it.
        self.corrects = pair.proposal.owner is None and bool(pair.grid.guided) and not pair.sampled
        state = [*self.weights.state, *([] if self.prior_weight is None else [self.prior_weight])]
        self.captured = Captured(self._gradients, state, pair.owners)
        self._estimates: dict[int, tuple[Batch, Captured]] = {}

    def gradients(self, *rows: Tensor) -> Sequence[Tensor]:
        return self.captured(*rows)

    def notice_changes(self) -> None:
        for captured in (self.captured, *(captured for _, captured in self._estimates.values())):
            captured.notice_changes()

    def estimate(self, batch: Batch) -> float:
        def compute() -> list[Tensor]:
            with torch.no_grad():
                terms = self.pair.evaluate(self.weights.values(), batch)
                return [self._total(terms.bound(), batch) + _or_zero(terms.log_prior())]

        if id(batch) not in self._estimates:  # it may be scored only once, so it is captured the second time
            self._estimates[id(batch)] = batch, Captured(compute, self.weights.state, self.pair.owners)
            return float(compute()[0])
        return float(self._estimates[id(batch)][1]()[0])

    def _gradients(self, *rows: Tensor) -> list[Tensor]:
        return self._on_batch(self.batcher(*rows), self.leaves)

    def _on_batch(self, batch: Batch, leaves: Sequence[Tensor]) -> list[Tensor]:
        values = self.weights.values()
        terms = self.pair.evaluate(values, batch)
        if terms.of("score"):
            bound, surrogate = self._with_baseline([terms, self.pair.evaluate(values, batch)], batch)
        else:
            bound = self._total(terms.bound(), batch)
            surrogate = bound if self.prior_weight is None else self._total(terms.bound(self.prior_weight), batch)
        log_prior = terms.log_prior()
        hints = [self._total(terms.expected(terms.of("hint")), batch)] if terms.of("hint") else []
        if self.corrects:
            hints.append(CORRECTION * self._total(terms.agreement(), batch))
        surrogate = added([surrogate, *hints, *([] if log_prior is None else [log_prior])])
        return [bound.detach(), _or_zero(log_prior).detach(), *gradients_of(surrogate, leaves)]

    def _with_baseline(self, draws: list[Terms], batch: Batch) -> tuple[Tensor, Tensor]:
        """For draws that pass no gradient: the score-function estimate, in which each draw is the other's baseline."""
        bounds = [terms.bound(self.prior_weight, scored=True) for terms in draws]
        parts = []
        for terms, own, other in zip(draws, bounds, reversed(bounds), strict=True):
            ones = terms.scores()
            rows = None if ones.rows is None or other.rows is None else _centred(ones.rows) * other.rows.detach()
            shared = None if ones.shared is None else _centred(ones.shared) * self._total(other, batch).detach()
            parts.append(self._total(own, batch) - self._total(Total(rows, shared), batch))
        return added(self._total(terms.bound(), batch) for terms in draws) / 2, added(parts) / 2

    def _total(self, total: Total, batch: Batch) -> Tensor:
        frequencies, inflation = self.frequencies_of(batch), self.inflation(batch)
        return total.over(inflation if frequencies is None else frequencies.to(self.pair.dtype) * inflation)


class TableElbo(Elbo):
    """For variational EM's E-step. The table's gradient has only the batch's lines, so a step's cost does not grow."""

    def _gradients(self, *rows: Tensor) -> list[Tensor]:
        table = self.weights.leaves[TABLE]
        if not rows or not len(table):
            return super()._gradients(*rows)
        lines = table.detach().index_select(0, *rows).requires_grad_()
        batch = replace(self.batcher(*rows), numbers=lines)
        return self._on_batch(batch, [lines if leaf is table else leaf for leaf in self.leaves])


class Imitation(Elbo):
    """For a guide whose latents are all listed: its gradient leads to the exact posterior, from however far."""

    def _gradients(self, *rows: Tensor) -> list[Tensor]:
        batch = self.batcher(*rows)
        agreement = self._total(self.pair.evaluate(self.weights.values(), batch).agreement(), batch)
        return [torch.zeros(()), torch.zeros(()), *gradients_of(agreement, self.leaves)]


def gradients_of(value: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous gradients, with zeros for the leaves that the value does not depend on."""
    if not value.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return [slope.contiguous() for slope in torch.autograd.grad(value, leaves, materialize_grads=True)]


def _centred(ones: Tensor) -> Tensor:
    return ones - ones.detach()


def _or_zero(tensor: Tensor | None) -> Tensor:
    return torch.zeros(()) if tensor is None else tensor
