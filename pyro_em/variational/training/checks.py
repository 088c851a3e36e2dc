"""Faults of a pair that are found before training."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...errors import IntractableError
from ...program import Role
from ..elbo.batches import Batch
from ..elbo.divergence import is_point_mass
from ..elbo.pair import Pair, Way
from ..elbo.terms import Terms


def require_finite_start(pair: Pair, values: Mapping[str, Tensor], batch: Batch) -> None:
    """Raise, naming the site, if the ELBO at the initial values is not finite."""
    with pair.trial():
        for _ in range(3):  # one draw may be unlucky
            terms = pair.evaluate(values, batch)
            if terms.bound().over(1.0).isfinite():
                return
    raise ValueError(_fault(terms, batch))


def _fault(terms: Terms, batch: Batch) -> str:
    for name, factor in (*terms.named("choice").items(), *terms.named("data").items(), *terms.divergences.items()):
        own = name in terms.named("choice") and factor is terms.named("choice")[name]
        rows, shared = terms.expected([factor.holding(factor.values.exp()) if own else factor])
        if own and factor.values.isnan().any():
            return (
                f"site {name!r}: the guide's probabilities are NaN. If the data have gaps, fill them in for the guide."
            )
        total = rows if shared is None else shared[None]
        if total is None or total.isfinite().all():
            continue
        row = int((~total.isfinite()).nonzero()[0])
        where = "" if shared is not None else f" in row {row if batch.rows is None else int(batch.rows[row])}"
        if total.isnan().any() or not terms.grid.guided:
            return (
                f"site {name!r}: its log-density is not finite{where} at the initial values. Check that the guide "
                "stays in the support, that its inputs hold no NaN, and that the initial values suit the data."
            )
        latents = ", ".join(repr(site.name) for site in terms.grid.guided)
        return (
            f"site {name!r} is impossible{where} under a state of {latents} to which the guide gives mass, so the "
            "ELBO is -inf. Give that state probability 0 in the guide (a logit of -inf), or leave `guide` out."
        )
    return "the ELBO is not finite at the initial values"


def require_spread(pair: Pair, values: Mapping[str, Tensor], batch: Batch) -> None:
    """Refuse a guide that gives one value to a latent that must be integrated out: its objective bounds nothing."""
    names = [site.name for site in pair.layout.latents if site.role is Role.INTEGRATED and not is_point_mass(site)]
    if pair.proposal.owner is None or not names:
        return
    with pair.trial():
        first = pair.run_guide(values, batch, Way(), {}, {})
        names = [name for name in names if name in first and is_point_mass(first[name])]
        second = pair.run_guide(values, batch, Way(), {}, {}) if names else {}
    for name in names:
        # Pyro's Gaussian guides also end in a point mass, but at a value that they drew.
        if torch.equal(first[name].value, second[name].value):
            raise IntractableError(
                f"site {name!r} must be integrated out, but the guide gives it a single value, so its objective is no "
                "bound on the likelihood. Use a guide with a spread, such as AutoNormal, or leave `guide` out; or, "
                f"to maximise it as a parameter, pass roles={{{name!r}: 'mode'}}."
            )
