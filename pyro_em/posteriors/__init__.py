"""The E-step engines, behind one small protocol."""

from collections.abc import Sequence

from torch import Tensor

from ..program import Plate, Site
from .chain import Chain
from .elimination import Elimination
from .patterns import Patterns, frequent_patterns
from .posterior import Posterior
from .rows import Rows, suits
from .terms import Cells, Engine, Factor, Forms, Term, gather


def engine_for(terms: Sequence[Term], latents: Sequence[Site], plate: Plate | None, weights: Tensor | None) -> Engine:
    """The fastest engine that takes these terms."""
    if plate is not None and (frequent := frequent_patterns(terms, latents, plate)):
        return Patterns(terms, latents, plate, weights, frequent)
    if plate is not None and suits(terms, latents, plate):
        return Rows(terms, latents, plate, weights)
    return Elimination(terms, latents, plate, weights)


__all__ = ["Cells", "Chain", "Elimination", "Engine", "Factor", "Forms", "Posterior", "Term", "engine_for", "gather"]
