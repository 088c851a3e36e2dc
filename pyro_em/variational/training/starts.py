"""Where SVI starts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from pyro.distributions.hmm import HiddenMarkovModel

from ...errors import IntractableError
from ...planning import make_plan
from ..chains.whole import WholePair
from ..loop.ascent import Schedule
from ..loop.trainer import Trainer
from . import reach
from .teaching import teach

TRIAL_STEPS = 300


def start_from_em(trainer: Trainer, guide: Any) -> bool:
    """Go to the best point of EM's search, given latents and an exact E-step: SVI cannot leave a poor optimum."""
    layout, program, options = trainer.pair.layout, trainer.pair.program, trainer.options
    latent = program.latents or any(isinstance(site.distribution, HiddenMarkovModel) for site in program.sites)
    if options.starts == 1 or options.max_steps == 0 or layout.network_weights or not latent or not program.free:
        return False
    from ...em import search

    try:
        plan = make_plan(program, options.weights, grid=0)
    except IntractableError:
        return False
    outcome = search(plan, replace(options, max_steps=None, tol=1e-4 * program.rows**0.5, accelerate=True))
    if outcome.interrupted:
        raise KeyboardInterrupt
    trainer.weights.set(outcome.params)
    if options.guide is None and trainer.pair.sampled and not isinstance(trainer.pair, WholePair):
        reach.centre_on_priors(trainer, guide)
        teach(trainer, guide, plan.posterior(outcome.params).marginals())
    return True


def keep_best_start(trainer: Trainer, count: int, prepare: Callable[[], None]) -> None:
    """Run the given start and some random ones briefly, and leave the weights where the best of them got."""
    weights, judge = trainer.weights, trainer.judge()
    origin = best = weights.snapshot()
    best_score = -math.inf
    for start in range(count):
        weights.restore(origin)
        if start:
            _scatter(trainer)
        prepare()
        ascent = trainer.ascent(Schedule(TRIAL_STEPS, judge), lambda: None)
        ascent.run()
        ascent.finish()
        if ascent.best_score > best_score:
            best, best_score = weights.snapshot(), ascent.best_score
    weights.restore(best)


def _scatter(trainer: Trainer) -> None:
    """Shuffle each layer's weights, which draws them anew, and move the model's other parameters by about a unit."""
    units = trainer.rates.units()
    for name, leaf in trainer.weights.leaves.items():
        entries = leaf.detach()
        if isinstance(trainer.pair.parameters[name].leaf, torch.nn.Parameter) and entries.dim() > 1:
            entries.copy_(entries.flatten()[torch.randperm(entries.numel())].view_as(entries))
        elif name in trainer.of_model and trainer.pair.parameters[name].constraint.event_dim < 2:
            entries.add_(0.5 * units[name] * torch.randn_like(entries))
