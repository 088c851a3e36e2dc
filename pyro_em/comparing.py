"""Several fits of the same data, side by side."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .analysis import criteria
from .analysis.uncertainty.ratio import RatioTest, ratio_test
from .result import Fit, warn

if TYPE_CHECKING:
    import pandas as pd


def compare(fits: Mapping[Any, Fit], by: str = "bic") -> "pd.DataFrame":
    """A line for each fit of the same data, best first by "bic", "aic" or "icl"; `delta` is the distance from it."""
    import pandas as pd

    if by not in ("aic", "bic", "icl"):
        raise ValueError(f"by={by!r} is not one of 'aic', 'bic', 'icl'")
    if not isinstance(fits, Mapping) or not fits:
        raise ValueError("give the fits by name, as in compare({'two': fit2, 'three': fit3})")
    _require_same_data(fits, "compare")

    def line(fit: Fit) -> dict[str, Any]:
        icl = math.nan if fit._estimate.plan is None and fit._estimate.program.summed else fit.icl
        figures = {name: getattr(fit, name) for name in ("log_likelihood", "num_params", "aic", "bic")}
        return figures | {"icl": icl, "converged": fit.converged, "exact": fit._estimate.plan is not None}

    table = pd.DataFrame(map(line, fits.values()), list(fits)).sort_values(by, kind="stable")
    table.insert(5, "delta", table[by] - table[by].min())
    warn(_degenerate(fits, "its criteria mean little"))
    sizes = {name: criteria.sample_size(fit._estimate) for name, fit in fits.items()}
    if not math.isclose(min(sizes.values()), max(sizes.values()), rel_tol=1e-6):
        counts = ", ".join(f"{size:g} in {name!r}" for name, size in sizes.items())
        warn([f"the models cut the data into different numbers of rows ({counts}), so only `aic` compares them"])
    return table


def likelihood_ratio_test(
    null: Fit, alternative: Fit, replicates: int = 199, *, seed: int | None = 0, progress: bool = True
) -> RatioTest:
    """Test a model against a larger one, such as k components against k + 1, by a parametric bootstrap."""
    fits = {"null": null, "alternative": alternative}
    _require_same_data(fits, "likelihood_ratio_test")
    if alternative.num_params <= null.num_params:
        raise ValueError(
            f"the null has {null.num_params} free parameters and the alternative {alternative.num_params}; "
            "give the smaller model first"
        )
    warn(_degenerate(fits, "the ratio means little"))
    statistic = 2 * (alternative.log_likelihood - null.log_likelihood)
    return ratio_test(null._estimate, alternative._estimate, statistic, replicates, seed, progress)


def _degenerate(fits: Mapping[Any, Fit], so: str) -> list[str]:
    return [f"the fit {name!r} is degenerate, so {so}" for name, fit in fits.items() if "degenerate" in fit.status]


def _require_same_data(fits: Mapping[Any, Fit], asker: str) -> None:
    first = next(iter(fits))
    for name, fit in fits.items():
        if not isinstance(fit, Fit):
            raise TypeError(f"{name!r} is a {type(fit).__name__}; give what `pyro_em.fit` returned")
        estimate = fit._whole(asker)
        if name is not first and not criteria.same_data(fits[first]._estimate, estimate):
            raise ValueError(
                f"{first!r} and {name!r} observe different values, so their likelihoods cannot be compared. "
                "Fit both to the same rows, in the same units."
            )
