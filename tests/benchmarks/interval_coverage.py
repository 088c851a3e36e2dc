"""How often 95% intervals cover the truth in a separated mixture: python tests/benchmarks/interval_coverage.py."""

import argparse
import time

import numpy as np
import pandas as pd
from pyro_em.models import heights

import pyro_em

TRUTH = {"share": [0.4, 0.6], "mean": [160.0, 185.0], "sd": [5.0, 7.0]}
METHODS = "laplace", "sandwich", "bootstrap"


def stacked(values):
    """The five free entries, along the last dimension. The second share would only repeat the first."""
    return np.concatenate([np.asarray(values[name]) for name in TRUTH], -1)[..., 1:]


def covered(seed, rows, refits):
    """For one simulated data set, whether each method's interval holds each true value."""
    rng = np.random.default_rng(seed)
    group = rng.choice(2, rows, p=TRUTH["share"])
    x = rng.normal(np.take(TRUTH["mean"], group), np.take(TRUTH["sd"], group))
    fit, truth = pyro_em.fit(heights.model, x, seed=seed, progress=False), stacked(TRUTH)
    found = {"standard_errors": np.abs(stacked(fit.params) - truth) <= 1.96 * stacked(fit.standard_errors)}
    for method in METHODS:
        draws = fit.to_arviz(refits if method == "bootstrap" else 1000, method, seed=seed, progress=False).posterior
        # Of n draws, the k-th smallest has k / (n + 1) of the distribution below it on average.
        low, high = np.quantile(stacked(draws)[0], [0.025, 0.975], 0, method="weibull")
        found[method] = (low <= truth) & (truth <= high)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--refits", type=int, default=199)
    options = parser.parse_args()
    began = time.perf_counter()
    repeats = [covered(seed, options.rows, options.refits) for seed in range(options.repeats)]
    shares = {method: np.mean([found[method] for found in repeats], 0) for method in repeats[0]}
    table = pd.DataFrame(shares, ["share", "mean[0]", "mean[1]", "sd[0]", "sd[1]"]).T
    table["pooled"] = table.mean(axis=1)
    print((100 * table).round(1), f"{time.perf_counter() - began:.0f} s", sep="\n")
    return int(not table["pooled"].between(0.91, 0.99).all())


if __name__ == "__main__":
    raise SystemExit(main())
