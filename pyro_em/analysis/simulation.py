"""New observations from a fitted model, and the expected value of the ones that it was given."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..errors import IntractableError
from ..estimate import Estimate
from ..program import Program, isolated
from ..program.modules import module_mode
from .observations import require_simulable
from .simulator import Simulator

if TYPE_CHECKING:
    from ..variational.answers import Answers
    from .averaged import Averaged
    from .smoothed import OverStates

POSTERIOR_DRAWS = 200


def sample(estimate: Estimate, program: Program, seed: int) -> dict[str, Tensor]:
    """One new data set of the same shape and covariates, with the latents drawn afresh from their priors."""
    with isolated(seed):
        require_simulable(program)
        drawn = Simulator(program).data({name: value[None] for name, value in estimate.params.items()})
    return {name: value[0] for name, value in drawn.items()}


def reconstruct(estimate: Estimate, program: Program) -> dict[str, Tensor]:
    """The expected observations given each row's posterior. For a Categorical site, each category's probability."""
    if (chains := smoothed(estimate, program)) is not None:
        return chains.means()
    with posterior_answers(estimate, program) as draws:
        means = [answers.reconstruct() for answers in draws]
    return {name: torch.stack([mean[name] for mean in means]).mean(0) for name in means[0]}


def smoothed(estimate: Estimate, program: Program) -> "OverStates | Averaged | None":
    """Expectations under the exact posterior, if the fit has that and it is Gaussian or made of chains."""
    from .averaged import Averaged
    from .smoothed import OverStates

    plan = None if estimate.outcome.approximation is not None else estimate.plan_for(program)
    if plan is None or (plan.view is plan.program and not program.has_integrals):
        return None
    if (listed := OverStates(plan, estimate.params)).covers:
        return listed
    return averaged if (averaged := Averaged(plan, estimate.params)).covers else None


@contextmanager
def posterior_answers(estimate: Estimate, program: Program) -> Iterator[list["Answers"]]:
    """The fit's posterior on some data: in one piece, or as equally likely draws where it is too tangled for that."""
    from ..variational.answers import Answers
    from ..variational.layout import Layout
    from ..variational.pair import Pair, Proposal, Way

    if (approximation := estimate.outcome.approximation) is not None:
        with approximation.on(program) as answers:
            yield [answers]
        return
    layout = Layout(program)
    try:
        pair = None if program.has_integrals else Pair(layout, Proposal())
    except IntractableError:
        pair = None
    if pair is not None:
        ways = [Way()]
    else:
        plan = estimate.plan_for(program)
        assert plan is not None
        draws = plan.posterior(estimate.params).draw(POSTERIOR_DRAWS)
        names = tuple(site.name for site in layout.latents if not site.hidden)
        pair = Pair(layout, Proposal(names=names), list_states=False)
        ways = [Way(given={name: draws[name][index] for name in names}) for index in range(POSTERIOR_DRAWS)]
    with module_mode(False, program.call.model):
        yield [Answers(pair, estimate.params, way) for way in ways]
