"""Every ready-made pair recovers what simulated it, by EM and under its own guide."""

import functools
import importlib
import pkgutil

import pyro.distributions as dist
import pyro_em.models
import pytest
import torch
from oracle import two_clusters

import pyro_em


@functools.cache
def simulated():
    """For each model: its arguments, the name of a parameter, and that parameter's true value."""
    torch.manual_seed(0)
    rows = 600
    z, x = torch.arange(rows) % 2, torch.randn(rows, 1)
    answers = torch.bernoulli(torch.tensor([0.1, 0.85])[z, None].expand(-1, 6))
    leaning = torch.bernoulli((1.5 * x[:, 0]).sigmoid()).long()
    counts = torch.poisson((1 + 0.5 * x[:, 0]).exp()) * torch.bernoulli(torch.full((rows,), 0.7))
    regime = torch.arange(rows) // 15 % 2
    factor, group = torch.randn(rows, 1), torch.arange(rows) // 50
    design, effects = torch.cat([torch.ones(rows, 1), x], 1), torch.tensor([-1.0, 1.0]).repeat(6)
    sensors = (1.5 * (torch.arange(300) / 8).sin()[:, None] + 0.5 * torch.randn(300, 3)).double()
    return {
        "factor_analysis": ((factor * torch.tensor([2, 1, 1, -1]) + 0.5 * torch.randn(rows, 4),), "noise", [0.5] * 4),
        "mixture_of_factor_analysers": (
            (6 * z[:, None] + 0.7 * factor * torch.tensor([[1, 1, -1], [1, -1, 1]])[z] + 0.4 * torch.randn(rows, 3),),
            "means",
            [[0.0] * 3, [6.0] * 3],
        ),
        "mixed_model": (
            (group, design, design[:, :1], 2 - x[:, 0] + effects[group] + 0.5 * torch.randn(rows)),
            "fixed",
            [2.0, -1.0],
        ),
        "state_space": ((sensors,), "noise", [0.5] * 3),
        "item_response": (
            (torch.bernoulli((0.8 * torch.randn(1000, 1) + torch.tensor([-1, -0.5, 0, 0.5, 1])).sigmoid()),),
            "easiness",
            [-1.0, -0.5, 0.0, 0.5, 1.0],
        ),
        "heights": ((170 + 4 * two_clusters(rows),), "mean", [162.0, 178.0]),
        "gaussian_mixture": ((two_clusters(rows, 2),), "locs", [[-2.0, -2.0], [2.0, 2.0]]),
        "student_t_mixture": ((dist.StudentT(3.0, 6.0 * z, 1.0).sample(),), "locs", [0.0, 6.0]),
        "latent_classes": ((answers,), "weights", [0.5, 0.5]),
        "dawid_skene": ((answers,), "confusion", [[[0.9, 0.1], [0.15, 0.85]]] * 6),
        "latent_class_regression": (
            (torch.bernoulli(torch.tensor([0.1, 0.85])[leaning, None].expand(-1, 6)), x),
            "coef",
            [[1.5]],
        ),
        "regression_mixture": (
            (x, 4.0 * z + (2 * z - 1) * x[:, 0] + 0.5 * torch.randn(rows)),
            "slopes",
            [[-1.0], [1.0]],
        ),
        "zero_inflated": ((torch.cat([torch.ones(rows, 1), x], 1), counts), "count_coef", [1.0, 0.5]),
        "hmm": (((5 * regime + 0.5 * torch.randn(rows)).view(6, -1),), "locs", [0.0, 5.0]),
        "switching_regression": (
            (x, 4.0 * regime + (2 * regime - 1) * x[:, 0] + 0.5 * torch.randn(rows)),
            "slopes",
            [[-1.0], [1.0]],
        ),
    }


# The VAE has no exact E-step, and has tests of its own.
NAMES = [
    module.name for module in pkgutil.iter_modules(pyro_em.models.__path__) if module.name not in ("_parts", "vae")
]


@pytest.mark.parametrize("name", NAMES)
def test_the_pair_fits_both_ways(name):
    pair, (args, parameter, truth) = importlib.import_module(f"pyro_em.models.{name}"), simulated()[name]
    em = pyro_em.fit(pair.model, *args, guide=pair.guide, seed=0)
    estimate = em.params[parameter].abs() if parameter == "coef" else em.params[parameter]  # classes may swap
    torch.testing.assert_close(
        estimate, torch.tensor(truth).double(), atol=0.15, rtol=0.2 if parameter == "coef" else 0.01
    )

    svi = pyro_em.fit(pair.model, *args, guide=pair.guide, inference="vae", seed=0)
    bound = svi.bound()  # its error is 0 unless the guide draws a continuous latent
    assert em.converged and em.log_likelihood - 2 < bound.elbo <= em.log_likelihood + 1e-3 + 3 * bound.elbo_error
