"""New observations from a fitted model, and the expected value of the ones that it was given."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import IntractableError
from ..estimate import Estimate
from ..program import Program, Role, Site, isolated
from ..program.casting import Casting
from ..program.drawing import Drawn, FreshNoise, expanded, mapped, value_shape
from ..program.modules import module_mode
from .observations import require_simulable

if TYPE_CHECKING:
    from ..variational.answers import Answers

POSTERIOR_DRAWS = 200
# Entries that the draws made together may hold at one site.
BLOCK = 2**22
_ZERO = " zero"


def simulate(
    program: Program, params: Mapping[str, Tensor], latents: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """A data set for each draw of the parameters, by observed site, each with the draws along dimension 0.

    Every value in `params` and `latents` has the draws along dimension 0. A parameter that is left out keeps the
    program's value, and a latent that is left out is drawn from its prior. Missing and masked entries are drawn too.
    The noise comes from torch's generator.
    """
    given = {**params, **(latents or {})}
    count = len(next(iter(given.values()))) if given else 1
    given[_ZERO] = torch.zeros(count)

    def one(values: dict[str, Tensor]) -> dict[str, Tensor]:
        def draw(site: Site) -> Tensor:
            try:
                with FreshNoise(values[_ZERO]):
                    return expanded(site).sample()
            except NotImplementedError:
                raise IntractableError(
                    f"site {site.name!r}: a {type(site.distribution).__name__} cannot be sampled, so the model cannot "
                    "be simulated. Give the distribution a `sample` method."
                ) from None

        reading = replace(program.reading, values={name: values[name] for name in params})
        run = Drawn(program.call, reading, Casting(), {name: values[name] for name in latents or {}}, draw, True)
        return {site.name: site.value for site in run.sites if _is_data(site)}

    size = max(1, BLOCK // max((torch.Size(value_shape(site)).numel() + 1 for site in program.sites), default=1))
    with torch.no_grad(), module_mode(False, program.call.model):
        blocks = [
            mapped(one, {name: value[start : start + size] for name, value in given.items()}, "different")
            for start in range(0, count, size)
        ]
    return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}


def sample(
    estimate: Estimate, args: tuple, model_kwargs: Mapping[str, Any] | None = None, seed: int | None = None
) -> dict[str, Tensor]:
    """One new data set of the same shape and covariates, with the latents drawn afresh from their priors."""
    seed = int(torch.randint(2**62, ())) if seed is None else seed  # so that each call gives another
    with estimate.on(args, model_kwargs) as program, isolated(seed):
        require_simulable(program, untimed=True)
        drawn = simulate(program, {name: value[None] for name, value in estimate.params.items()})
    return {name: value[0] for name, value in drawn.items()}


def reconstruct(estimate: Estimate, args: tuple, model_kwargs: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
    """The expected observations given each row's posterior. For a Categorical site, each category's probability."""
    with estimate.on(args, model_kwargs) as program, posterior_answers(estimate, program) as draws:
        means = [answers.reconstruct() for answers in draws]
    return {name: torch.stack([mean[name] for mean in means]).mean(0) for name in means[0]}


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


def _is_data(site: Site) -> bool:
    return site.role is Role.OBSERVED and not isinstance(site.distribution, dist.Unit)
