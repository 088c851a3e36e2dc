"""New observations from a fitted model, and the expected value of the ones that it was given."""

from torch import Tensor

from ..estimate import Estimate
from ..program import Program, isolated
from .mixtures import gaussian_mixture_draw
from .observations import data_sites, require_simulable
from .simulator import Simulator


def sample(estimate: Estimate, program: Program, seed: int) -> dict[str, Tensor]:
    """One new data set of the same shape and covariates, with the latents drawn afresh from their priors."""
    with isolated(seed):
        require_simulable(program)
        if (drawn := gaussian_mixture_draw(program, estimate.params)) is not None:
            return drawn
        drawn = Simulator(program).data({name: value[None] for name, value in estimate.params.items()})
    return {name: value[0] for name, value in drawn.items()}


def reconstruct(estimate: Estimate, program: Program) -> dict[str, Tensor]:
    """The expected observations given each row's posterior. For a Categorical site, each category's probability."""
    from .expectations import Expectations, mean_in_full

    if (approximation := estimate.outcome.approximation) is not None:
        with approximation.on(program) as answers:
            return answers.reconstruct()
    plan, priors = estimate.plan_for(program), set(program.priors)
    assert plan is not None
    names = {site.name for site in data_sites(program) if site.label is None and site not in priors}
    return Expectations(plan, estimate.params).means(mean_in_full, names)
