"""Put exchangeable labels in the order that some reference values suggest."""

import numpy as np
import torch
from torch import Tensor

from ..planning import Plan
from ..program import Site, connected
from .loop import Climb, Climbs, Rule
from .starts import from_responsibilities

_MOST_ROUNDS = 12
_MOST_FOR_A_CHAIN = 50  # its moves have to be learned again


def relabelled(plan: Plan, climb: Climb, reference: Tensor, rule: Rule) -> Climb | None:
    """A climb at the same maximum whose states best match the θ `reference`; None if they do already, or cannot.

    Nothing is assumed about the parameters: the responsibilities are permuted, an M-step follows, and the result
    counts only if its objective is as high.
    """
    if plan.has_integrals:
        return None  # the responsibilities alone would not bring the continuous latents along
    found, wanted = (plan.posterior_at(theta).log_marginals() for theta in (climb.theta[None], reference))
    orders: dict[Site, list[int]] = {}
    for group in _sharing_labels(plan):
        order = _best_order(np.sum([_overlap(plan, latent, found[latent], wanted[latent]) for latent in group], 0))
        orders |= dict.fromkeys(group, order)
    if all(order == sorted(order) for order in orders.values()):
        return None
    potentials = {
        latent: found[latent][..., order].movedim(-1, 0)[None].clamp(min=-1e4) for latent, order in orders.items()
    }
    climbs = Climbs(plan, from_responsibilities(plan, reference, potentials, thorough=True), rule)
    (other,) = climbs.all
    for _ in range(_MOST_FOR_A_CHAIN if plan.has_chains else _MOST_ROUNDS):
        if other.status or other.objective >= climb.objective - climb.rounding:
            break
        climbs.advance([other])
    return (
        other
        if other.objective >= climb.objective - 4 * climb.rounding - (rule.tol if other.converged else 0)
        else None
    )


def _sharing_labels(plan: Plan) -> list[list[Site]]:
    """The latents of a loop are one latent at different times, and share one order."""
    program = plan.view
    links: dict[Site, set] = {latent: set() for part in plan.parts for latent in part.latents}
    for site in program.sites:
        for latent in program.scope(site):
            if latent in links and (latent.loops or latent.in_markov or not latent.plates):
                links[latent] |= {(name, latent.num_states) for name in program.inputs(site) & program.free.keys()}
    return connected({latent: list(names) for latent, names in links.items()})


def _overlap(plan: Plan, latent: Site, found: Tensor, wanted: Tensor) -> np.ndarray:
    """[j, k]: how well the reference's state j explains the rows that are now in state k."""
    states = found.shape[-1]
    shares = found.exp().reshape(-1, states)
    weights = next((part.weights for part in plan.parts if latent.plates == (part.plate,)), None)
    shares = shares if weights is None else shares * weights[:, None]
    return torch.mm(wanted.clamp(min=-1e30).reshape(-1, states).T, shares).numpy()


def _best_order(overlap: np.ndarray) -> list[int]:
    """For each reference state, the state to put there: pairs are swapped while that helps."""
    order = np.arange(len(overlap))
    while True:
        now = overlap[:, order]
        own = now.diagonal()
        gains = now + now.T - own[:, None] - own
        gains -= 1e-9 * (np.abs(own[:, None]) + np.abs(own))
        first, second = np.unravel_index(gains.argmax(), gains.shape)
        if not gains[first, second] > 0:
            return order.tolist()
        order[[first, second]] = order[[second, first]]
