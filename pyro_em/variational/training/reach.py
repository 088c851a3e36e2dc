"""A start for a model whose initial values are on another scale than its data."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributions import constraints

from ...program import Site, inputs_of
from ...program.drawing import value_shape
from ...program.sites import base_constraint, support_of
from ..elbo.layout import Layout
from ..elbo.pair import Pair, Proposal, Way
from ..guides.amortized import AmortizedGuide
from ..guides.heads import gaussian_head, plain_support
from ..loop.trainer import Trainer

# A start is out of reach if it puts a typical value this many deviations away.
FAR = 30.0


def bring_within_reach(layout: Layout, guide: AmortizedGuide, weights: Tensor | None) -> bool:
    """Centre the guide where the data put a latent, if that is far from a prior that is itself fitted.

    A step is a fraction of a deviation, so the guide would never get there. Returns whether the start is so far off
    that the model's parameters should be fitted before the guide may move.
    """
    program, latents = layout.program, layout.latents
    measured = [s.value for s in layout.data if s.value.numel() and not support_of(s.distribution).is_discrete]
    if layout.network_weights or program.summed or not latents or not any(x.abs().max() > FAR for x in measured):
        return False
    pair = Pair(layout, Proposal(names=tuple(site.name for site in latents)))
    shares = torch.ones(layout.rows) if weights is None else weights / weights.mean()
    given = {site.name: site.value.detach().double().expand(value_shape(site)).clone() for site in latents}

    def misfit() -> Tensor:
        terms = pair.evaluate(pair.initial, None, Way(given=given))
        return -terms.expected(terms.of("data")).over(shares)

    carriers = [site for site in latents if _carries_the_scale(layout, site)]
    if not carriers:
        return float(misfit()) > FAR**2 / 2 * sum(x.numel() for x in measured)
    free = {
        site.name: given[site.name].requires_grad_() for site in carriers if plain_support(site) is constraints.real
    }
    if not free or not _minimise(misfit, list(free.values())):
        return False
    moved = False
    for index, head in enumerate(guide.heads):
        if head.name in free and head.centre is not None and head.spread is not None:
            found = free[head.name].detach().reshape(-1, len(head.centre))
            centre = found.median(0).values  # a row whose data say little may have gone anywhere
            spread = 1.5 * (found - centre).abs().median(0).values
            if ((centre - head.centre).abs() + spread > FAR * head.spread).any():
                guide.heads[index], moved = replace(head, centre=centre, spread=spread.maximum(head.spread)), True
    return moved


def lift_scales(trainer: Trainer, guide: AmortizedGuide) -> None:
    """Once the noise has grown to the data's size, raise the scales that stayed behind, where that costs little.

    An effect that is tiny beside the noise has almost no gradient on a log scale, and its latent would collapse.
    """
    layout, weights = trainer.pair.layout, trainer.weights
    if any(_carries_the_scale(layout, site) for site in layout.latents):
        return
    free, values = layout.program.free, weights.values(torch.float64)
    scales = [name for name in trainer.of_model if base_constraint(free[name].constraint) is constraints.positive]
    growth = {name: float((values[name] / free[name].value).median()) for name in scales if values[name].numel()}
    most = max(growth.values(), default=1.0)
    entries = float(sum(site.value.numel() for site in layout.data))
    entries *= 1.0 if trainer.options.weights is None else float(trainer.options.weights.mean())
    for name in (name for name in growth if most > FAR * max(growth[name], 1.0)):
        score, snapshot, heads = trainer.judge()(), weights.snapshot(), guide.heads
        weights.set({name: free[name].value * most / 2})
        centre_on_priors(trainer, guide)
        if not trainer.judge()() > score - entries / 2:
            weights.restore(snapshot)
            guide.heads = heads
    trainer.train_on(trainer.pool, trainer.kept_out)  # the rates were recorded with the earlier heads


def centre_on_priors(trainer: Trainer, guide: AmortizedGuide) -> None:
    """Put the automatic guide's continuous latents in the units of their priors at the present parameters."""
    pair, heads = trainer.pair, guide.heads
    if any(head.spread is not None for head in heads):
        given = {site.name: site.value for site in pair.layout.latents}
        with torch.no_grad():
            sites = {s.name: s for s in pair.run_model(trainer.weights.values(torch.float64), pair.whole, given).sites}
        guide.heads = [h if h.spread is None else gaussian_head(h, sites[h.name], pair.layout) for h in heads]


def _carries_the_scale(layout: Layout, site: Site) -> bool:
    """Whether it falls to this latent's prior to reach the data, and not to an intercept or a loading beside it."""
    program = layout.program
    real = {name for name, item in program.free.items() if base_constraint(item.constraint) is constraints.real}
    arguments = program.arguments(site)
    if not inputs_of(arguments.get("loc")).isdisjoint(program.free):
        return True
    beside = inputs_of(*(program.arguments(other).get("loc") for other in layout.data))
    return beside.isdisjoint(real) and not inputs_of(*arguments.values()).isdisjoint(program.free)


def _minimise(function: Callable[[], Tensor], leaves: list[Tensor]) -> bool:
    """Move the leaves towards the function's minimum, and say whether that worked."""
    search = torch.optim.LBFGS(leaves, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        search.zero_grad()
        value = function()
        value.backward()
        return value.detach()

    try:
        search.step(closure)
    except (RuntimeError, ValueError, ArithmeticError):  # the search went where the model is not defined
        return False
    return all(leaf.isfinite().all() for leaf in leaves)
