"""The two identities behind EM and the VAE, measured on a fit.

log-likelihood = ELBO + KL gap
ELBO = reconstruction − prior term
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from torch import Tensor

from ...errors import IntractableError
from ...estimate import Estimate
from ...planning import Plan
from ...program import Program
from ...program.modules import module_mode
from ...variational.elbo.layout import Layout
from ...variational.elbo.pair import Pair, Proposal
from ...variational.elbo.terms import Terms
from ...variational.fitted import importance
from ...variational.fitted.answers import Answers
from ...variational.fitted.approximation import FittedGuide
from ...variational.fitted.refinement import amortization_gap
from ...variational.guides.proposals import propose
from ...variational.training import checks
from .reconstruction import expected_log_density

_SLACK = 3e-4  # nats a row, as much as quadrature may be out by


@dataclass(frozen=True)
class Decomposition:
    """Totals over the rows, in nats. An error is a Monte Carlo standard error, and 0 for what is exact."""

    log_likelihood: float
    elbo: float
    kl_gap: float  # KL(q ‖ posterior), never negative
    reconstruction: float  # E_q log p(x | z)
    kl_prior: float  # KL(q ‖ prior)
    exact: bool  # whether the log-likelihood is; otherwise it is estimated by importance sampling
    error: float  # of the log-likelihood
    elbo_error: float
    family_gap: float  # the part of the gap that the best q of the guide's family for each row would still have
    amortization_gap: float  # the rest
    kl_by_dimension: Mapping[str, Tensor]  # for each latent, each entry's KL from the prior, averaged over the rows

    def __str__(self) -> str:
        lines = [
            ("log-likelihood", self.log_likelihood, "exact" if self.exact else f"± {self.error:.3f}, an estimate"),
            ("  ELBO", self.elbo, f"± {self.elbo_error:.3f}" if self.elbo_error else ""),
            ("    reconstruction", self.reconstruction, ""),
            ("    − prior term", -self.kl_prior, ""),
            ("  KL gap", self.kl_gap, ""),
            ("    family of q", self.family_gap, ""),
            ("    amortization", self.amortization_gap, ""),
        ]
        return "\n".join(f"{label:20}{value:14.3f}  {note}".rstrip() for label, value, note in lines)


def bound(
    estimate: Estimate,
    args: tuple,
    model_kwargs: Mapping[str, Any] | None = None,
    guide: Callable[..., Any] | None = None,
) -> Decomposition:
    """Take the bound apart at the fitted parameters, for the fit's own q or for another guide.

    That guide's parameters come from the param store if they are there, and else keep their initial values.
    """
    stored = {name: value.detach().double() for name, value in pyro.get_param_store().items()}
    with estimate.on(args, model_kwargs) as program:
        weighted = program is estimate.program and estimate.options.weights is not None
        frequencies = estimate.options.weights if weighted else torch.ones(program.rows)
        assert frequencies is not None
        plan, approximation = estimate.plan_for(program), estimate.outcome.approximation
        log_likelihood, error = _log_likelihood(estimate, program, plan, frequencies)
        if guide is None and approximation is None and plan is not None:
            frequencies = frequencies if weighted else torch.ones(plan.view.rows)  # in long data, the groups
            reconstruction = expected_log_density(plan, estimate.params, frequencies)
            by_dimension = _exact_divergences(plan, estimate.params, frequencies, reconstruction - log_likelihood)
            parts = log_likelihood, log_likelihood, 0.0, reconstruction, reconstruction - log_likelihood
            return Decomposition(*parts, True, 0.0, 0.0, 0.0, 0.0, by_dimension)
        with approximation.on(program) if guide is None else _answers_of(guide, estimate, program, stored) as answers:
            if len(frequencies) == program.rows:
                by_dimension = answers.divergence_by_entry(frequencies if weighted else None)
            else:
                by_dimension = answers.weighing_groups(frequencies / frequencies.mean()).divergence_by_entry()
                answers, frequencies = answers.weighing_groups(frequencies), torch.ones(program.rows)
            reconstruction, elbo, elbo_error = _estimated(answers, frequencies, log_likelihood, error)
            amortization = amortization_gap(answers, frequencies) if math.isfinite(elbo) else math.inf
    gap = log_likelihood - elbo
    amortization = max(min(amortization, gap), 0.0)
    parts = log_likelihood, elbo, gap, reconstruction, reconstruction - elbo
    return Decomposition(*parts, plan is not None, error, elbo_error, gap - amortization, amortization, by_dimension)


def _exact_divergences(
    plan: Plan, params: Mapping[str, Tensor], frequencies: Tensor, total: float
) -> dict[str, Tensor]:
    """Each latent's share of the prior term, if the rows' states can simply be listed."""
    program = plan.program
    if plan.view is not program or plan.has_integrals:
        return {}
    if len(program.latents) == 1 and not (site := program.latents[0]).event_rank and not site.hidden:
        return {site.name: total / (math.prod(site.shape) * frequencies.mean()[None])}
    with suppress(IntractableError), module_mode(False, program.call.model):
        return Answers(Pair(Layout(program), Proposal()), params).divergence_by_entry(frequencies)
    return {}


def _log_likelihood(
    estimate: Estimate, program: Program, plan: Plan | None, frequencies: Tensor
) -> tuple[float, float]:
    if plan is not None:
        return estimate.total(program, plan.pointwise(estimate.params)[0]), 0.0
    with estimate.outcome.approximation.on(program) as answers:
        found = importance.log_likelihood(answers)
    return estimate.total(program, found.pointwise), found.error(frequencies)


@contextmanager
def _answers_of(guide: Any, estimate: Estimate, program: Program, stored: Mapping[str, Tensor]) -> Iterator[Answers]:
    if isinstance(guide, FittedGuide):
        with guide.approximation.on(program) as answers:
            yield type(answers)(answers.pair, {**answers.values, **estimate.params})
        return
    layout = Layout(program)
    with module_mode(False, program.call.model, guide):
        proposal = propose(guide, layout, {name: v for name, v in stored.items() if name not in estimate.params})
        own = {name: item.value for name, item in proposal.parameters.items()}
        answers = Answers(Pair(layout, proposal), {**estimate.params, **own})
        checks.require_spread(answers.pair, answers.values, answers.pair.whole)
        yield answers


def _estimated(
    answers: Answers, frequencies: Tensor, log_likelihood: float, its_error: float
) -> tuple[float, float, float]:
    """The reconstruction, the ELBO and its error. Noise that takes the bound above the log-likelihood is cut off."""
    draws = _draws_of_the_bound(answers, frequencies)
    (reconstruction, elbo), error = draws.mean(0).tolist(), _error(draws)
    better = elbo
    if log_likelihood - elbo < 20 * error and answers.pair.has_closed_form:
        # Near the posterior, the noise of log q − log p at the draw cancels the reconstruction's; a formula has none.
        drawn = copy.copy(answers)
        drawn.pair = copy.copy(answers.pair)
        drawn.pair.has_closed_form = frozenset()
        if _error(draws := _draws_of_the_bound(drawn, frequencies)) < error:
            better, error = float(draws[:, 1].mean()), _error(draws)
    if better - log_likelihood > 8 * (error + its_error) + _SLACK * float(frequencies.sum()):
        raise ValueError(
            f"the guide's ELBO, {better:.3f} ± {error:.3f}, is above the log-likelihood, {log_likelihood:.3f}, so it "
            "is no bound. Give the guide's sites the scales that they have in the model, and no auxiliary site whose "
            "density the model does not balance."
        )
    better = min(better, log_likelihood)
    return reconstruction + better - elbo if math.isfinite(elbo) else reconstruction, better, error


def _error(draws: Tensor) -> float:
    return float(draws[:, 1].std()) / math.sqrt(len(draws)) if len(draws) > 1 else 0.0


def _draws_of_the_bound(answers: Answers, frequencies: Tensor) -> Tensor:
    """The reconstruction and the ELBO under each of some draws, with shape (draws, 2)."""
    count = answers.affordable(16, 1000) if answers.pair.sampled else 1
    totals = torch.zeros(count, 2)
    for batch in answers.chunks():
        shares = frequencies.expand(answers.layout.rows)
        shares = shares if batch.rows is None else shares[batch.rows]

        def read(terms: Terms, shares: Tensor = shares) -> list[Tensor]:
            return [torch.stack([terms.expected(terms.of("data")).over(shares), terms.bound().over(shares)])]

        totals += torch.stack([found[0] for found in answers.repeat(read, count, batch)])
    return totals
