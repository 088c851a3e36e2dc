"""The decomposition of the bound, against closed forms."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.distributions import kl_divergence

import pyro_em

pytestmark = pytest.mark.usefixtures("float64")
# Two factors are much alike, so the posterior is strongly correlated. Two idle ones are too many for quadrature.
LOADINGS = torch.tensor([[1.0, 0.9, 1.2, 0.5], [0.9, 1.1, 0.7, 0.8], [0.0] * 4, [0.0] * 4], dtype=torch.float64)
PRECISION = torch.eye(4) + LOADINGS @ LOADINGS.T


def mixture(x):
    mean = pyro.param("mean", torch.tensor([-1.0, 1.0]))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(torch.tensor([0.4, 0.6])))
        pyro.sample("x", dist.Normal(mean[z], 1.0), obs=x)


def linear(x):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(torch.zeros(4), 1.0).to_event(1))
        # The clamp never acts, but it keeps the Gaussian E-step away.
        pyro.sample("x", dist.Normal((z @ LOADINGS).clamp(-99, 99), 1.0).to_event(1), obs=x)


def mean_field(x):
    """The best mean-field q, but for a shift of its means."""
    with pyro.plate("rows", len(x)):
        loc = x @ LOADINGS.T @ PRECISION.inverse() + 0.2
        pyro.sample("z", dist.Normal(loc, PRECISION.diag().rsqrt()).to_event(1))


def fit(model, x, **options):
    return pyro_em.fit(model, x, seed=0, progress=False, **options)


def test_after_em_there_is_no_gap():
    x, weights = torch.randn(50) * 2, torch.randint(1, 4, (50,)).double()
    result = fit(mixture, x, weights=weights)
    found, posterior = result.bound(), result.posterior()["z"]
    prior_term = weights @ kl_divergence(posterior, dist.Categorical(torch.tensor([0.4, 0.6])))
    reconstruction = weights @ (posterior.probs * dist.Normal(result.params["mean"], 1.0).log_prob(x[:, None])).sum(1)
    assert found.exact and found.kl_gap == found.error == 0 and found.elbo == pytest.approx(result.log_likelihood)
    assert (found.kl_prior, found.reconstruction) == pytest.approx((float(prior_term), float(reconstruction)))
    assert found.kl_by_dimension["z"].item() == pytest.approx(float(prior_term / weights.sum()))


def test_another_guide_is_lower_by_its_kl_from_the_posterior():
    def guide(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Categorical(logits=x[:, None] * pyro.param("slopes", torch.zeros(2))))

    x, slopes = torch.randn(50) * 2, torch.tensor([-0.2, 0.3])
    pyro.param("slopes", slopes.clone())
    result = fit(mixture, x)
    found = result.bound(guide=guide)
    gap = kl_divergence(dist.Categorical(logits=x[:, None] * slopes), result.posterior()["z"]).sum()
    assert found.kl_gap == pytest.approx(float(gap)) and found.elbo_error == 0
    assert found.family_gap < 0.01 * found.kl_gap  # a categorical for each row can be the posterior
    assert result.bound(guide=result.guide).kl_gap == pytest.approx(0, abs=1e-8)


def test_a_vaes_guide_can_be_measured_on_ems_fit():
    x = torch.randn(50) * 2
    exact, learned = fit(mixture, x), fit(mixture, x, inference="vae")
    gap = kl_divergence(learned.posterior()["z"], exact.posterior()["z"]).sum()
    assert exact.bound(guide=learned.guide).kl_gap == pytest.approx(float(gap), abs=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_importance_sampling_agrees_with_the_closed_form_within_its_error(seed):
    torch.manual_seed(seed)
    marginal = dist.MultivariateNormal(torch.zeros(4), LOADINGS.T @ LOADINGS + torch.eye(4))
    x = marginal.sample((100,))
    found = fit(linear, x, inference="vae", guide=mean_field).bound()
    assert not found.exact and 0 < found.error < 0.6
    assert abs(found.log_likelihood - marginal.log_prob(x).sum()) < 3 * found.error

    family = 100 * (PRECISION.diag().log().sum() - PRECISION.logdet()) / 2
    amortization = 100 * 0.2**2 * PRECISION.sum() / 2
    assert found.family_gap == pytest.approx(float(family), rel=0.08)
    assert found.amortization_gap == pytest.approx(float(amortization), rel=0.08)
    q = pyro.poutine.trace(mean_field).get_trace(x).nodes["z"]["fn"].base_dist
    by_dimension = kl_divergence(q, dist.Normal(0.0, 1.0))
    torch.testing.assert_close(found.kl_by_dimension["z"], by_dimension.mean(0))
    assert found.kl_prior == pytest.approx(float(by_dimension.sum()))
    assert "an estimate" in str(found)


def test_rows_in_many_chunks(monkeypatch):
    x = torch.randn(300) * 2
    whole = fit(mixture, x).bound()
    monkeypatch.setattr("pyro_em.variational.elbo.splitting.CHUNK_ENTRIES", 1000)
    assert fit(mixture, x).bound().reconstruction == pytest.approx(whole.reconstruction)


@pytest.mark.parametrize("shift", [0.0, 0.01])
def test_a_guide_at_or_beside_the_posterior_has_its_own_small_gap(shift):
    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=x)

    def guide(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(x / 2 + shift, 0.5**0.5))

    found = fit(model, torch.randn(200)).bound(guide=guide)
    assert found.kl_gap >= 0 and found.kl_gap == pytest.approx(200 * shift**2, abs=2 * shift + 1e-9)
    assert found.elbo == pytest.approx(found.reconstruction - found.kl_prior) and found.elbo_error < 0.01


def scaled_and_masked(x):
    with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=1 + (x > 0)), pyro.poutine.mask(mask=x.abs() < 3):
        z = pyro.sample("z", dist.Categorical(torch.tensor([0.4, 0.6])))
        pyro.sample("x", dist.Normal(pyro.param("mean", torch.tensor([-1.0, 1.0]))[z], 1.0), obs=x)


def two_latents(x):
    with pyro.plate("rows", len(x) // 5, dim=-2):
        z = pyro.sample("z", dist.Bernoulli(0.4))
        with pyro.plate("items", 5, dim=-1):
            wide = pyro.sample("wide", dist.Bernoulli(0.1 + 0.3 * z))
            pyro.sample("x", dist.Normal(pyro.param("mean", torch.tensor(1.0)) * z, 1 + wide), obs=x.view(-1, 5))


@pytest.mark.parametrize("model", [scaled_and_masked, two_latents])
def test_the_engines_terms_are_those_of_running_the_exact_guide(model):
    result = fit(model, torch.randn(50) * 2)
    found, expected = result.bound(), result.bound(guide=result.guide)
    assert (found.reconstruction, found.kl_prior) == pytest.approx((expected.reconstruction, expected.kl_prior))
    torch.testing.assert_close(found.kl_by_dimension, expected.kl_by_dimension)


def test_a_guide_whose_elbo_is_no_bound_does_not_pass_for_the_posterior():
    def model(x):
        with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=0.1):
            pyro.sample("x", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=x)

    def unscaled(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(x / 2, 0.7))

    with pytest.raises(ValueError, match="above the log-likelihood"):
        fit(model, torch.linspace(-2, 2, 20)).bound(guide=unscaled)
