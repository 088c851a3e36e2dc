"""From a trainer's weights to what a fit hands back: parameters, a posterior and warnings."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import transform_to

from ...program.modules import Buffers
from ..chains.continuous import ChainPair
from ..chains.summed import SummedPair
from ..chains.whole import WholePair
from ..elbo.batches import Batcher
from ..elbo.pair import Pair, Way
from ..elbo.scoring import Wanted
from ..elbo.splitting import chunk_size
from ..fitted.approximation import Approximation
from ..replay.capture import repeated
from .setup import Setup

# A latent whose every entry is within this many nats of its prior, on average, tells nothing about the rows.
COLLAPSED = 0.01


def fitted(setup: Setup, values: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Approximation | None]:
    """The model's parameters, and the learned posterior unless q is the exact one."""
    pair = setup.pair
    params = {name: values[name] for name in pair.program.parameters}
    params = pair.reported(params) if isinstance(pair, WholePair) else params
    if isinstance(pair, SummedPair):
        return params, None
    guide = pair if isinstance(pair, ChainPair) else setup.guide
    own = {name: values[name] for name in pair.proposal.parameters}
    modules = list(dict.fromkeys(module for module, _ in setup.buffers.places))
    return params, Approximation(pair.program, guide, params, own, Buffers(modules, torch.float64))


def write_modules(setup: Setup, values: Mapping[str, Tensor]) -> None:
    """A guide's modules are trained in place, as are the buffers of all."""
    for name, item in setup.pair.proposal.parameters.items():
        if isinstance(item.leaf, torch.nn.Parameter):
            item.write(values[name])
    setup.buffers.write()


def medians(setup: Setup, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The guide's median of each parameter to which it gives a distribution."""
    pair, names, found = setup.pair, sorted(setup.pair.spread), dict[str, Tensor]()
    if not names:
        return found
    batch = Batcher(pair.layout, setup.trainer.batcher.style).least()

    def draw() -> list[Tensor]:
        sites = pair.run_guide(values, batch, Way(), {}, {})
        return [sites[name].value for name in names]

    with pair.trial():
        for name, draws in zip(names, zip(*repeated(draw, 4001, pair.owners), strict=True), strict=True):
            item = pair.parameters[name]
            transform = transform_to(item.constraint)  # entry by entry, a median could leave the constraint
            found[name] = transform(transform.inv(torch.stack(draws)).median(0).values).reshape(item.value.shape)
    return found


def collapse_warnings(setup: Setup, values: Mapping[str, Tensor]) -> list[str]:
    """A warning for each latent of the rows that the guide has left at its prior."""
    layout = setup.pair.layout
    local = [site.name for site in layout.latents if layout.plate in site.plates and site.num_states > 1]
    if not local or layout.rows < 2:
        return []
    pair, batcher = Pair(layout, setup.pair.proposal), Batcher(layout, setup.trainer.batcher.style)
    sample = None if batcher.style is None else torch.randperm(layout.rows)[: min(chunk_size(pair), 256)]
    with pair.trial():
        terms = pair.evaluate(values, batcher(sample), Way(Wanted.DIMENSIONS))
    tables = {name: pair.grid.expect(factor, terms.weights).values for name, factor in terms.divergences.items()}
    return [
        f"posterior collapse at site {name!r}: the guide is within {COLLAPSED} nats of the prior in every dimension, "
        "so the latent says nothing about a row. Try `kl_warmup=`, more `starts`, or a narrower likelihood."
        for name in local
        if name in tables and tables[name].flatten(0, -2).mean(0).abs().max() < COLLAPSED
    ]
