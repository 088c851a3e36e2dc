"""A Normal whose location is linear in the parameters, with covariates that are data.

`bilinear.py` takes more kinds of site, but needs many passes over the rows for each covariate where this needs one.
"""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from ..families import REGRESSION
from ..program import broadcast_shape
from .drafts import Draft, padded
from .entries import Entries, Pool, Tracer, Unsuitable
from .linear import linear_location, require_few


def as_regression(draft: Draft, pool: Pool) -> Draft:
    """The draft with its covariates among its statistics and its coefficients as a table, or `Unsuitable`."""
    term = draft.term
    assert term.columns is not None
    slot, lead = draft.slots["scale"], len(term.scope)
    scale = Tracer(pool, term.scope).trace(slot.value, slot.chain)
    covariates, coefficients = _design(draft, pool)
    covariates = covariates[(None,) * lead]
    shape = broadcast_shape(covariates.shape[:-1], term.columns.shape[:-1])
    columns = torch.cat([covariates.expand(*shape, -1), term.columns.expand(*shape, 1)], -1)
    entries = {
        "coef": Entries(padded(coefficients, lead, len(term.shape), coefficients.shape[-1:])),
        "scale": replace(scale, ids=padded(scale.ids, lead, len(term.shape))),
    }
    return replace(draft, family=REGRESSION, slots={}, term=replace(term, columns=columns), entries=entries)


def _design(draft: Draft, pool: Pool) -> tuple[Tensor, Tensor]:
    """Covariates (*shape, n), and for each state the numbers (*states, n) of their coefficients.

    One backward pass with random weights gives a fingerprint of the column that each entry multiplies in a state.
    Only one column for each fingerprint is then computed.
    """
    term, slot = draft.term, draft.slots["loc"]
    replay, zeros = linear_location(draft, pool)
    if not zeros:
        raise Unsuitable("its location has no parameter")
    owners = [(name, position) for name, value in zeros.items() for position in range(value.numel())]
    probe = torch.rand(slot.value.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 0.5
    prints: list[float] = []
    columns: list[Tensor] = []
    chosen: list[dict[int, int]] = []
    one = int(pool.constants(torch.ones(1)))
    for states in itertools.product(*(latent.spread(latent.states) for latent in term.scope)):
        latents = {latent.name: state for latent, state in zip(term.scope, states, strict=True)}
        with torch.enable_grad():
            leaves = {name: value.clone().requires_grad_() for name, value in zeros.items()}
            (offset,) = replay(leaves | latents)
            total = (offset * probe).sum()
            gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
        offset = offset.detach()
        found = [*torch.cat([gradient.flatten() for gradient in gradients]).tolist(), total.item()]
        used: dict[int, int] = {}
        for owner, fingerprint in zip([*owners, None], found, strict=True):
            if fingerprint == 0:
                continue
            same = (i for i, known in enumerate(prints) if abs(known - fingerprint) <= 1e-12 * abs(known))
            column = next((i for i in same if i not in used), len(columns))
            require_few(column + 1)
            if column == len(columns):
                prints.append(fingerprint)
                columns.append(offset if owner is None else replay(_unit(zeros, *owner) | latents)[0] - offset)
            used[column] = one if owner is None else pool.source(owner[0]).start + owner[1]
        chosen.append(used)
    if not columns:
        raise Unsuitable("its location is 0")
    ids = torch.tensor([[used.get(column, 0) for column in range(len(columns))] for used in chosen])
    covariates = padded(torch.stack(columns, -1), 0, len(term.shape), (len(columns),))
    return covariates, ids.view(*(int(latent.num_states) for latent in term.scope), -1)


def _unit(zeros: dict[str, Tensor], name: str, position: int) -> dict[str, Tensor]:
    unit = zeros[name].clone(memory_format=torch.contiguous_format)
    unit.view(-1)[position] = 1
    return zeros | {name: unit}
