"""KL(q ‖ p) of one site in closed form."""

from torch import Tensor
from torch.distributions import MultivariateNormal, Normal, kl_divergence

from ...program import Site


def is_point_mass(site: Site) -> bool:
    """Whether a guide gives the site a single value."""
    return type(site.distribution).__name__ == "Delta"


def closed_form(guide: Site, model: Site, by_entry: bool) -> Tensor | None:
    """The divergence at each place of the model's site, or None if there is no formula.

    A correlated Gaussian against independent ones has one value for all its entries. `by_entry` asks for that of each
    marginal instead, which leaves out what the correlation adds.
    """
    q, p = guide.distribution, model.distribution
    if is_point_mass(guide) or not q.has_rsample:
        return None
    if isinstance(q, MultivariateNormal) and isinstance(p, Normal) and model.shape == (*guide.shape, *q.event_shape):
        spread = q.scale_tril.square().sum(-1).sqrt()
        marginals = kl_divergence(Normal(q.loc, spread, validate_args=False), p)
        # The entropy of q falls short of that of its marginals by this much; it is shared among the entries.
        correlation = spread.log() - q.scale_tril.diagonal(0, -2, -1).log()
        return marginals if by_entry else marginals + correlation
    if guide.shape != model.shape or q.event_shape != p.event_shape:
        return None
    try:
        return kl_divergence(q, p)
    except NotImplementedError:
        return None
