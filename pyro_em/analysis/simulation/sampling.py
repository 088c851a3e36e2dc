"""New observations from a fitted model."""

from torch import Tensor

from ...estimate import Estimate
from ...program import Program, isolated
from ..observations import require_simulable
from .mixtures import gaussian_mixture_draw
from .simulator import Simulator


def sample(estimate: Estimate, program: Program, seed: int) -> dict[str, Tensor]:
    """One new data set of the same shape and covariates, with the latents drawn afresh from their priors."""
    with isolated(seed):
        require_simulable(program)
        if (drawn := gaussian_mixture_draw(program, estimate.params)) is not None:
            return drawn
        drawn = Simulator(program).data({name: value[None] for name, value in estimate.params.items()})
    return {name: value[0] for name, value in drawn.items()}
