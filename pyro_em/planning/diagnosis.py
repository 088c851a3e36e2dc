"""Say what is wrong with a θ: collapsed and empty components, and rows that are impossible."""

import torch
from torch import Tensor

from ..errors import DataError
from ..families.base import AT_FLOOR
from ..families.forms import is_impossible
from ..posteriors import Chain, Term
from ..posteriors.schedule import Layout
from ..program import Role
from ..program.timeline import LAG
from .numeric import NEAR_FLOOR
from .plan import Plan


def count_collapsed(plan: Plan, theta: Tensor) -> list[int]:
    """For each start, the number of cells at their floor."""
    return (plan.forms_and_sharpness(theta)[1] > AT_FLOOR).sum(1).tolist()


def describe_collapsed(plan: Plan, theta: Tensor) -> list[str]:
    """Words for each site that has collapsed components, at a θ of one start."""
    tables, free = plan.split(theta)
    found = []
    for block, some in zip(plan.blocks, tables, strict=True):
        sharpness = block.sharpness(some, block.family.form(some))
        flags = None if sharpness is None else sharpness > AT_FLOOR
        for draft in block.drafts if flags is not None and flags.any() else ():
            if (own := flags[0][draft.term.cell]).any():  # type: ignore[index]
                found.append(_components(draft.term, own))
    sharpness = plan.numeric.forms(plan.numeric.packing.unpack(free), 1)[1][1:, 0]
    sources = zip(plan.numeric.sources, sharpness, strict=True)
    return found + [f"site {source.terms[-1].name!r}" for source, sharp in sources if sharp > NEAR_FLOOR]


def is_structureless(plan: Plan, theta: Tensor) -> bool:
    """Whether every row has much the same posterior, as it has at the saddle where all components are alike."""
    by_states: dict[int, list[Tensor]] = {}
    for logits in plan.posterior_at(theta).log_marginals().values():
        by_states.setdefault(logits.shape[-1], []).append(logits.exp().reshape(-1, logits.shape[-1]))
    return all(len(shares := torch.cat(some)) > 1 and shares.std(0).max() < 0.03 for some in by_states.values())


def _components(term: Term, flags: Tensor) -> str:
    words = f"site {term.name!r}"
    for axis, latent in enumerate(term.scope):
        states = flags.movedim(axis, 0).reshape(flags.shape[axis], -1).any(1).expand(int(latent.num_states))
        words += f", components {states.nonzero()[:, 0].tolist()} of {latent.name.split(LAG)[0]!r}"
    by_place = flags.reshape(-1, *flags.shape[len(term.scope) :]).any(0)
    if by_place.dim() and 1 < by_place.shape[-1] == by_place.numel() and not by_place.all():
        words += f", columns {by_place.flatten().nonzero()[:20, 0].tolist()}"
    return words


def describe_empty(plan: Plan, theta: Tensor) -> list[str]:
    """Words for each latent in a plate that has states which no row belongs to, at a θ of one start."""
    statistics = plan.expect(theta).statistics
    found = []
    for part in plan.parts:
        if isinstance(part.engine, Chain):
            for site, total in part.engine.occupancy(plan.forms(theta)).items():
                found += _empty(plan, site.name, total)
            continue
        own = {
            latent.name: latent
            for latent in part.latents
            if latent.plates and latent.role is Role.SUMMED and not latent.grid
        }
        for term in part.engine.terms:
            latent = own.pop(term.name, None)
            if latent is None or term.cells is None or term.codes is None or term.cells.width != latent.num_states:
                continue
            total = statistics[term.cells][0].reshape(-1, term.cells.width)[term.places.unique()].sum(0)
            found += _empty(plan, term.name, total)
    return found


def _empty(plan: Plan, name: str, total: Tensor) -> list[str]:
    # States too many to have a parameter each, such as the values of a count, are not components.
    if len(total) > 1 + sum(item.value.numel() for item in plan.program.parameters.values()):
        return []
    empty = (total < 1e-8 * total.sum().clamp(max=1)).nonzero()[:, 0].tolist()
    return [f"components {empty} of {name!r}"] if empty else []


def raise_for_start(plan: Plan, theta: Tensor) -> None:
    """Raise for a θ whose objective is not finite, naming the site and the row."""
    forms = plan.forms(theta)
    advice = "at the initial values. Change those, or the constraints that keep its arguments valid."
    for part in plan.parts:
        for term in part.engine.terms:
            log_density = term.factor(forms).log_density[0].expand(Layout(term.scope, term.plates).sizes)
            log_density = log_density.reshape(-1, *log_density.shape[len(term.scope) :])
            undefined = (log_density.isnan() | log_density.isposinf()).any(0)
            for bad, problem in (
                (undefined, "an undefined density"),
                (is_impossible(log_density).all(0), "probability 0"),
            ):
                if bad.any():
                    row = int(bad.movedim(term.plates.index(part.plate), 0).nonzero()[0, 0]) if part.plate else 0
                    raise DataError(term.name, f"row {row} has {problem} {advice}")
        if not (pointwise := part.engine.pointwise(forms)[0]).isfinite().all():
            row = int((~pointwise.isfinite()).nonzero()[0])
            raise DataError(part.engine.terms[-1].name, f"row {row} has probability 0 in every state {advice}")
    raise DataError(
        plan.program.priors[0].name if plan.program.priors else plan.program.sites[-1].name,
        f"the objective is not finite {advice}",
    )
