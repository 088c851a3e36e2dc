"""Say what is wrong with a θ: collapsed and empty components, and rows that are impossible."""

import torch
from torch import Tensor

from ..errors import DataError
from ..families.forms import is_impossible
from ..posteriors import Term
from ..posteriors.schedule import Layout
from .plan import Plan

# A numerical fit nears its floor without reaching it.
_NEAR_FLOOR = 0.1


def count_collapsed(plan: Plan, theta: Tensor) -> list[int]:
    """For each start, the number of cells at their floor."""
    tables, free = plan.split(theta)
    flags = [block.collapsed(some) for block, some in zip(plan.blocks, tables, strict=True)]
    count = sum((flag.sum(1) for flag in flags if flag is not None), torch.zeros(len(theta), dtype=torch.long))
    if plan.numeric.sources:
        count = count + (plan.numeric.forms(plan.numeric.packing.unpack(free), len(theta))[1] > _NEAR_FLOOR).sum(0)
    return count.tolist()


def describe_collapsed(plan: Plan, theta: Tensor) -> list[str]:
    """Words for each site that has collapsed components, at a θ of one start."""
    tables, free = plan.split(theta)
    found = []
    for block, some in zip(plan.blocks, tables, strict=True):
        flags = block.collapsed(some)
        for draft in block.drafts if flags is not None and flags.any() else ():
            if (own := flags[0][draft.term.cell]).any():  # type: ignore[index]
                found.append(_components(draft.term, own))
    sharpness = plan.numeric.forms(plan.numeric.packing.unpack(free), 1)[1][1:, 0]
    sources = zip(plan.numeric.sources, sharpness, strict=True)
    return found + [f"site {source.terms[-1].name!r}" for source, sharp in sources if sharp > _NEAR_FLOOR]


def _components(term: Term, flags: Tensor) -> str:
    words = f"site {term.name!r}"
    for axis, latent in enumerate(term.scope):
        states = flags.movedim(axis, 0).reshape(flags.shape[axis], -1).any(1).expand(int(latent.num_states))
        words += f", components {states.nonzero()[:, 0].tolist()} of {latent.name!r}"
    by_place = flags.reshape(-1, *flags.shape[len(term.scope) :]).any(0)
    if by_place.dim() and 1 < by_place.shape[-1] == by_place.numel() and not by_place.all():
        words += f", columns {by_place.flatten().nonzero()[:20, 0].tolist()}"
    return words


def describe_empty(plan: Plan, theta: Tensor) -> list[str]:
    """Words for each latent in a plate that has states which no row belongs to, at a θ of one start."""
    statistics = plan.expect(theta).statistics
    found = []
    for part in plan.parts:
        own = {latent.name: latent for latent in part.latents if latent.plates and not latent.in_markov}
        for term in part.engine.terms:
            latent = own.pop(term.name, None)
            if latent is None or term.cells is None or term.codes is None or term.cells.width != latent.num_states:
                continue
            total = statistics[term.cells][0].reshape(-1, term.cells.width)[term.places.unique()].sum(0)
            if empty := (total < 1e-8 * total.sum().clamp(max=1)).nonzero()[:, 0].tolist():
                found.append(f"components {empty} of {term.name!r}")
    return found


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
