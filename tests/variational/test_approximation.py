"""Rows that get an optimisation of their own, whatever gradient mode the caller is in."""

import pytest
import torch
from zoo import mixture, two_clumps, vae


def exact(params, x):
    joint = torch.distributions.Normal(params["mean"], params["sd"]).log_prob(x[:, None]) + params["share"].log()
    return joint.softmax(1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_new_rows_are_solved_with_gradients_off(mode):
    fit, new = vae(mixture, two_clumps(40), inference="variational_em", max_steps=5, tol=0), two_clumps(9)
    estimate = fit._estimate
    with estimate.on((new,)) as program, mode():
        found = estimate.outcome.approximation.posterior(program)
    torch.testing.assert_close(found["z"].probs, exact(fit.params, new), atol=0.02, rtol=0)
    with torch.no_grad():
        found = fit.posterior(new + 1)
    torch.testing.assert_close(found["z"].probs, exact(fit.params, new + 1), atol=0.02, rtol=0)
