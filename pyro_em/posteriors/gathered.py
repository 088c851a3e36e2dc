"""A term in long form, seen from the groups whose latents its entries pick."""

from dataclasses import dataclass

from torch import Tensor

from .terms import Factor, Forms, Part, Term


@dataclass(eq=False, kw_only=True)
class Gathered(Term):
    """Its only plate is that of the groups."""

    inner: Term
    group: Tensor  # of each entry, broadcasting to the inner shape

    def factor(self, forms: Forms) -> Factor:
        entries, lead = self.inner.entries(forms), 1 + len(self.scope)
        entries = entries.expand(*entries.shape[:lead], *self.inner.shape)
        entries = entries.sum_to_size(*entries.shape[:lead], *self.group.shape).flatten(lead)
        total = entries.new_zeros(*entries.shape[:lead], self.shape[0]).index_add_(lead, self.group.flatten(), entries)
        return Factor(self.scope, self.plates, total)

    def statistics(self, weights: Tensor, forms: Forms) -> Part:
        weights = weights.index_select(-1, self.group.flatten()).unflatten(-1, self.group.shape)
        return self.inner.summed(weights.expand(*weights.shape[: 1 + len(self.scope)], *self.inner.shape), forms)

    @property
    def seconds(self) -> float:
        return self.inner.seconds

    @property
    def differs_by_row(self) -> bool:
        return True
