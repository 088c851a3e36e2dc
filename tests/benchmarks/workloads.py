"""Plain Pyro models and simulated data, with a start that every side is given."""

from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch.distributions import constraints


class Workload(NamedTuple):
    kind: str  # "diag", "full" or "classes"
    x: np.ndarray
    start: np.ndarray  # the means, or each item's probability of a 1

    def model(self):
        states, columns = self.start.shape
        start, kind = torch.tensor(self.start), self.kind
        shares, ones = start.new_ones(states) / states, torch.ones_like(start)
        identities = torch.eye(columns, dtype=start.dtype).repeat(states, 1, 1) if kind == "full" else None

        def model(x):
            weights = pyro.param("weights", shares, constraint=constraints.simplex)
            with pyro.plate("rows", len(x)):
                z = pyro.sample("z", dist.Categorical(weights))
                if kind == "classes":
                    component = dist.Bernoulli(pyro.param("probs", start, constraints.unit_interval)[z]).to_event(1)
                elif kind == "diag":
                    component = dist.Normal(
                        pyro.param("locs", start)[z], pyro.param("sds", ones, constraints.positive)[z]
                    ).to_event(1)
                else:
                    covs = pyro.param("covs", identities, constraints.positive_definite)
                    component = dist.MultivariateNormal(pyro.param("locs", start)[z], covs[z])
                pyro.sample("x", component, obs=x)

        return model


def simulate(kind, rows, columns, states):
    rng = np.random.default_rng(0)
    z = rng.integers(states, size=rows)
    if kind == "classes":
        probs = rng.uniform(0.2, 0.8, (states, columns))
        return Workload(kind, (rng.random((rows, columns)) < probs[z]) * 1.0, rng.uniform(0.3, 0.7, probs.shape))
    centres = rng.normal(size=(states, columns)) * 3 / columns**0.5
    return Workload(kind, centres[z] + rng.normal(size=(rows, columns)), centres + 0.3 * rng.normal(size=centres.shape))
