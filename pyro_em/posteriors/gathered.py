"""A term in long form, seen from the groups whose latents its entries pick."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..families import Totals
from .terms import Factor, Forms, Part, Term


@dataclass(eq=False, kw_only=True)
class Gathered(Term):
    """Its only plate is that of the groups."""

    inner: Term
    group: Tensor  # of each entry, broadcasting to the inner shape

    @cached_property
    def _counts(self) -> Any:
        """If T(x) is one-hot: how often each group, in each state, has each code of each cell. It is sparse."""
        inner, sizes = self.inner, [int(latent.num_states) for latent in self.scope]
        if inner.codes is None or inner.cells is None:
            return None
        from scipy.sparse import csr_array

        states = torch.arange(math.prod(sizes)).view(*sizes, *[1] * self.group.dim())
        weight = torch.ones(()) if inner.weight is None else inner.weight
        parts = (
            weight.double(),
            (states * self.shape[0] + self.group).int(),
            (inner.places * inner.cells.width + inner.codes).int(),
        )
        counts, lines, columns = (part.expand(*sizes, *inner.shape).flatten().numpy() for part in parts)
        return csr_array(
            (counts, (lines, columns)), (len(states.flatten()) * self.shape[0], inner.cells.size * inner.cells.width)
        )

    def factor(self, forms: Forms) -> Factor:
        if self._counts is not None and self.cells is not None and not (natural := forms[self.cells][0]).requires_grad:
            total = torch.stack([torch.from_numpy(self._counts @ own.flatten().numpy()) for own in natural])
            return Factor(
                self.scope, self.plates, total.view(len(total), *(int(own.num_states) for own in self.scope), -1)
            )
        entries, lead = self.inner.entries(forms), 1 + len(self.scope)
        entries = entries.expand(*entries.shape[:lead], *self.inner.shape)
        entries = entries.sum_to_size(*entries.shape[:lead], *self.group.shape).flatten(lead)
        total = entries.new_zeros(*entries.shape[:lead], self.shape[0]).index_add_(lead, self.group.flatten(), entries)
        return Factor(self.scope, self.plates, total)

    def statistics(self, weights: Tensor, forms: Forms) -> Part:
        if self._counts is not None and (cells := self.cells) is not None:
            total = torch.stack([torch.from_numpy(own.flatten().numpy() @ self._counts) for own in weights])
            return Part(cells, None, Totals(total.view(len(total), *cells.shape, cells.width)))
        weights = weights.index_select(-1, self.group.flatten()).unflatten(-1, self.group.shape)
        return self.inner.summed(weights.expand(*weights.shape[: 1 + len(self.scope)], *self.inner.shape), forms)

    @property
    def blocks(self) -> list[Tensor]:
        return self.inner.blocks

    @property
    def seconds(self) -> float:
        return self.inner.seconds

    @property
    def differs_by_row(self) -> bool:
        return True
