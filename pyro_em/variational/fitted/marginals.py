"""The marginal distribution, under a guide, of each latent that it draws at random."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ...program import Site
from ...program.drawing import expanded, unclamped
from ...program.program import holdings
from ..elbo.pair import Pair, Way

# A latent that depends on an earlier random one gets a mixture over this many draws of it.
UPSTREAM_DRAWS = 32


def drawn_marginals(pair: Pair, values: Mapping[str, Tensor]) -> dict[str, Any]:
    """The guide's own distribution where that is the marginal; else its mixture over the latents that it depends on."""
    states = pair.grid.states(guided=True)
    count = len(next(iter(states.values()))) if states else 1

    def runs(draws: int) -> list[dict[str, Site]]:
        each = [{name: listed[index] for name, listed in states.items()} for index in range(count)]
        with torch.no_grad(), pyro.validation_enabled(False):
            return [pair.run_guide(values, pair.whole, Way(), state, {}) for _ in range(draws) for state in each]

    if not pair.sampled:
        return {}
    found, twice, many = {}, runs(1 if pair.proposal.owner is None else 2), None
    for name in pair.sampled:
        chosen = twice[:count]
        if not all(_same(one[name], other[name]) for one, other in zip(twice, twice[count:], strict=False)):
            chosen = many = many or runs(UPSTREAM_DRAWS)
        components = [_whole(run[name]) for run in chosen]
        if all(_same(run[name], chosen[0][name]) for run in chosen[1:]):
            found[name] = components[0]
        else:
            logits = [_log_weight(pair, run, name).expand(components[0].batch_shape) for run in chosen]
            found[name] = Mixture(components, torch.stack(logits))
    return found


def _whole(site: Site) -> Any:
    return dist.Independent(expanded(site), site.event_rank) if site.event_rank else expanded(site)


def _same(one: Site, other: Site) -> bool:
    held = zip(holdings(one.distribution).values(), holdings(other.distribution).values(), strict=False)
    return all(torch.equal(a, b) for a, b in held if isinstance(a, Tensor) and isinstance(b, Tensor))


def _log_weight(pair: Pair, run: Mapping[str, Site], name: str) -> Tensor:
    """log q of the states of the listed latents that this one may depend on."""
    site, total = pair.layout.sites[name, False], torch.zeros(())
    for other in pair.layout.beside(site, pair.grid.guided):
        if set(other.plates) <= set(site.plates):
            own = run[other.name]
            log_q = unclamped(own, own.log_prob()).expand(own.shape)
            total = total + (log_q.flatten(-own.event_rank).sum(-1) if own.event_rank else log_q)
    return total


class Mixture(dist.TorchDistribution):
    """`components` of one shape, with probabilities `probs` along dimension 0."""

    arg_constraints: ClassVar[dict] = {}

    def __init__(self, components: Sequence[Any], logits: Tensor) -> None:
        super().__init__(components[0].batch_shape, components[0].event_shape, validate_args=False)
        self.components, self.probs = components, logits.softmax(0)

    @property
    def support(self) -> Any:
        return self.components[0].support

    @property
    def mean(self) -> Tensor:
        return self._average([component.mean for component in self.components])

    @property
    def variance(self) -> Tensor:
        mean = self.mean
        return self._average([part.variance + (part.mean - mean).square() for part in self.components])

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        chosen = dist.Categorical(self.probs.movedim(0, -1)).sample(sample_shape)[(..., *[None] * self.event_dim)]
        draws = torch.stack([component.sample(sample_shape) for component in self.components])
        return draws.take_along_dim(chosen[None], 0)[0]

    def log_prob(self, value: Tensor) -> Tensor:
        parts = [part.log_prob(value) + share.log() for part, share in zip(self.components, self.probs, strict=True)]
        return torch.stack(parts).logsumexp(0)

    def _average(self, parts: list[Tensor]) -> Tensor:
        return (torch.stack(parts) * self.probs[(..., *[None] * self.event_dim)]).sum(0)
