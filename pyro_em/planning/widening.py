"""Give Gaussian sites that share a parameter the same covariates, so that one block can estimate it.

The first step of an autoregression has no lag, but has the scale of all the others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch.nn.functional as F

from ..families import MULTIPLE_REGRESSION, REGRESSION
from ..families.gaussian import MultivariateNormal, Normal
from ..program import Site, connected
from .drafts import Draft, as_affine
from .entries import Entries


def widened(drafts: Mapping[Site, Draft], uses: Mapping[Site, Sequence[str]]) -> dict[Site, Draft]:
    """Replacements for the drafts that need them."""
    found: dict[Site, Draft] = {}
    for kind in (Normal, MultivariateNormal):
        for group in connected({site: uses[site] for site, draft in drafts.items() if isinstance(draft.family, kind)}):
            counts = {site: _covariates(drafts[site]) for site in group}
            most = max(counts.values())
            found |= {site: _with_covariates(drafts[site], most) for site, count in counts.items() if count < most}
    return found


def _responses(draft: Draft) -> int:
    return draft.entries["tril"].ids.shape[-1] if "tril" in draft.entries else 1


def _covariates(draft: Draft) -> int:
    return draft.width - _responses(draft)


def _with_covariates(draft: Draft, count: int) -> Draft:
    term, responses, (location, scale) = as_affine(draft.term), _responses(draft), draft.entries
    assert term.columns is not None
    ids, lead = draft.entries[location].ids, term.columns.dim() - 1
    covariates, columns = term.covariates, term.columns[..., -responses:]
    if location == "loc":
        covariates = columns.new_ones((1,) * (lead + 1))
    elif covariates is None:
        covariates = term.columns[..., :-responses]
    extra = count - covariates.shape[-1]
    slopes = term.slopes
    if slopes:
        own = slopes[0] if len(slopes) > 1 else slopes[0].new_zeros(*[1] * (lead + 1), slopes[0].shape[-1])
        slopes = F.pad(own, (0, 0, 0, extra)), slopes[-1]
    term = replace(term, covariates=F.pad(covariates, (0, extra)), columns=columns, slopes=slopes)
    coef = F.pad(ids.reshape(*ids.shape[:lead], responses, -1), (0, extra)).flatten(-2)
    family = MULTIPLE_REGRESSION if scale == "tril" else REGRESSION
    return replace(
        draft, family=family, term=term.simplified(), entries={"coef": Entries(coef), scale: draft.entries[scale]}
    )
