"""Where SVI starts."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from pyro.distributions.hmm import HiddenMarkovModel

from ...em import search
from ...errors import IntractableError
from ...planning import make_plan
from ..chains.whole import WholePair
from ..guides.amortized import AmortizedGuide
from ..loop.ascent import Schedule
from ..loop.trainer import Trainer
from . import reach
from .setup import Setup
from .teaching import teach

TRIAL_STEPS = 300


def find_start(setup: Setup) -> None:
    """Move the weights from their initial values to where the ascent begins."""
    trainer, options, pair, tol = setup.trainer, setup.options, setup.pair, setup.tol
    searched, stepping = _start_from_em(setup), options.max_steps != 0
    if not searched and setup.far and trainer.of_model and isinstance(setup.guide, AmortizedGuide):
        trainer.fit_model(10 * tol)
        reach.lift_scales(trainer, setup.guide)
    elif not searched and options.optim is None and stepping:
        trainer.fit_offsets(10 * tol)

    # A step of the user's own guide may be slow, so a short fit is not to begin with thousands of them.
    most = 5000 if options.guide is None or options.max_steps is None else max(options.max_steps, 200)

    def prepare_guide() -> None:
        # A guide that knows nothing yet would pull all the classes to one place, so an E-step comes first.
        classes = pair.grid.guided and not pair.layout.network_weights and options.optim is None
        chain = isinstance(pair, WholePair) and stepping
        if trainer.of_guide and searched and pair.sampled:
            trainer.fit_guide(min(5000, most), tol, 4)  # the parameters are at their best, so the work is all here
        elif trainer.of_guide and (classes or chain or searched or trainer.by_turns):
            trainer.fit_guide(min(2000, most) if searched else 200, 10 * tol, 1)

    if not searched and (options.starts or 1) > 1 and stepping:
        _keep_best_start(trainer, options.starts or 1, prepare_guide)
    else:
        prepare_guide()


def _start_from_em(setup: Setup) -> bool:
    """Go to the best point of EM's search, given latents and an exact E-step: SVI cannot leave a poor optimum."""
    trainer, options, layout, program = setup.trainer, setup.options, setup.pair.layout, setup.pair.program
    latent = program.latents or any(isinstance(site.distribution, HiddenMarkovModel) for site in program.sites)
    if options.starts == 1 or options.max_steps == 0 or layout.network_weights or not latent or not program.free:
        return False
    try:
        plan = make_plan(program, options.weights, grid=0)
    except IntractableError:
        return False
    outcome = search(plan, replace(options, max_steps=None, tol=1e-4 * program.rows**0.5, accelerate=True))
    if outcome.interrupted:
        raise KeyboardInterrupt
    trainer.weights.set(outcome.params)
    guide = setup.guide
    if options.guide is None and isinstance(guide, AmortizedGuide) and guide.built and setup.pair.sampled:
        reach.centre_on_priors(trainer, guide)
        teach(trainer, guide, plan.posterior(outcome.params).marginals())
    return True


def _keep_best_start(trainer: Trainer, count: int, prepare: Callable[[], None]) -> None:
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
