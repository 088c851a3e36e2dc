"""Draw a plain Gaussian mixture a class at a time. The model itself would make and factor a covariance for each row."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch import distributions as kinds

from ...program import Program, Role
from ..observations import full_shape

_SPREADS = {"scale": kinds.Normal, "_unbroadcasted_scale_tril": kinds.MultivariateNormal}


def gaussian_mixture_draw(program: Program, params: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """New data; or None, unless each row is a Categorical class and then a Gaussian, with the same arguments in all."""
    sites, rows = [site for site in program.sites if site not in program.priors], program.rows
    if [site.role for site in sites] != [Role.SUMMED, Role.OBSERVED] or program.tape.escaped or program.tape.random:
        return None
    latent, site = sites
    spread = next((name for name, kind in _SPREADS.items() if isinstance(site.distribution, kind)), None)
    shape, joint = full_shape(site), spread != "scale"
    if not (isinstance(latent.distribution, kinds.Categorical) and spread and program.scope(site) == (latent,)):
        return None
    if latent.label is not None or latent.hidden or latent.shape != (rows,) or site.shape[:1] != (rows,):
        return None
    if not site.plates or site.axis(latent.plates[0]) or (joint and len(shape) != 2):
        return None
    batched = {name: value[None] for name, value in params.items()}
    choice = program.over_states(latent, [program.arguments(latent)["_param"]], batched)[0][0, 0]
    probs = choice if vars(latent.distribution).get("probs") is latent.distribution._param else choice.softmax(-1)
    arguments = program.arguments(site)
    locs, spreads = (own[0] for own in program.over_states(site, [arguments["loc"], arguments[spread]], batched))
    ranks = (probs, 2), (locs[0], len(shape)), (spreads[0], len(shape) + joint)
    if any(table.dim() == rank and len(table) > 1 for table, rank in ranks):
        return None

    generator = np.random.default_rng(int(torch.randint(2**62, ())))  # several times quicker than torch in float64
    counts = generator.multinomial(rows, (probs / probs.sum()).flatten().numpy())
    drawn = torch.from_numpy(generator.standard_normal(shape))
    for state, part in enumerate(drawn.split(counts.tolist())):
        scale = spreads[state % len(spreads)]
        torch.add(
            part @ scale.reshape(scale.shape[-2:]).T if joint else part * scale, locs[state % len(locs)], out=part
        )
    return {site.name: drawn.index_select(0, torch.from_numpy(generator.permutation(rows)))}
