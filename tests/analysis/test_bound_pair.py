"""`fit.model` and `fit.guide` in Pyro's own losses, under the float32 default and with validation on."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from subjects import fit
from torch.distributions import constraints

from pyro_em import AmortizedGuide

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:TraceEnum_ELBO found no sample sites", "ignore:the fit did not converge"
)

COMPONENTS = {
    "entries": lambda locs: dist.Normal(locs, 1.0).to_event(1),
    "masked": lambda locs: dist.Normal(locs, 1.0).mask(torch.tensor([True, False, True])).to_event(1),
    "counts": lambda locs: dist.Poisson(locs.exp()).to_event(1),
    "codes": lambda locs: dist.Categorical(logits=locs[..., None] * torch.arange(4)).to_event(1),
    "vectors": lambda locs: dist.MultivariateNormal(locs, torch.eye(3)),
}


def locations():
    return pyro.param("locs", torch.tensor([[0.0] * 3, [1.0] * 3]))


def mixture(component):
    def model(x, seen=None):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(torch.tensor([0.4, 0.6])))
            pyro.sample("x", component(locations()[z]), obs=x, obs_mask=seen)

    return model


def scores(whole_rows=False):
    x = (torch.randint(2, (40, 3)) + 2 * torch.randint(2, (40, 1))).float()
    x[0] = torch.nan
    return x.masked_fill(torch.rand(40, 1 if whole_rows else 3) < 0.2, torch.nan)


def enumerated(fitted, *args):
    return -TraceEnum_ELBO(max_plate_nesting=1).loss(fitted.model, config_enumerate(fitted.guide), *args)


@pytest.mark.parametrize("name", COMPONENTS)
def test_gaps_are_left_out(name):
    x = scores()
    fitted = fit(mixture(COMPONENTS[name]), x, starts=1)
    # Under the true posterior, every draw gives the log-likelihood.
    for loss in Trace_ELBO(), Trace_ELBO(3, max_plate_nesting=1, vectorize_particles=True):
        assert -loss.loss(fitted.model, fitted.guide, x) == pytest.approx(fitted.log_likelihood)
    assert enumerated(fitted, x) == pytest.approx(fitted.log_likelihood)


def test_gaps_under_a_hidden_class():
    def model(x):
        with pyro.plate("rows", len(x)):
            classes = dist.Categorical(torch.tensor([0.4, 0.6]))
            pyro.sample("x", dist.MixtureSameFamily(classes, COMPONENTS["entries"](locations())), obs=x)

    x = scores()
    fitted = fit(model, x, starts=1)
    assert enumerated(fitted, x) == pytest.approx(fitted.log_likelihood)


def test_gaps_in_codes_that_the_model_casts():
    def model(x):
        probs = pyro.param("probs", torch.ones(3) / 3, constraint=constraints.simplex)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Categorical(probs), obs=x.long())

    x = torch.tensor([0, 1, 2, 2, torch.nan])
    assert enumerated(fit(model, x), x) == pytest.approx(torch.tensor([0.25, 0.25, 0.5, 0.5]).log().sum().item())


def test_gaps_stay_gaps_and_part_of_a_simplex_is_refused():
    x, partly = ((own + 1) / (own + 1).nansum(1, keepdim=True) for own in (scores(whole_rows=True), scores()))
    fitted = fit(mixture(lambda locs: dist.Dirichlet(locs.exp(), validate_args=False)), x, starts=1)
    assert torch.equal(Predictive(fitted.model, num_samples=1)(x)["x"][0].isnan(), x.isnan())
    with pytest.raises(ValueError, match=r"site 'x'.*partly missing"):
        TraceEnum_ELBO(max_plate_nesting=1).loss(config_enumerate(fitted.model), lambda x: None, partly)


@pytest.mark.parametrize("inference", ["em", "vae"])
@pytest.mark.parametrize("how", ["nan", "obs_mask", "both"])
def test_missing_rows(inference, how):
    x = scores(whole_rows=True)
    args = (x,) if how == "nan" else (x if how == "both" else x.nan_to_num(), ~x[:, 0].isnan())
    fitted = fit(mixture(COMPONENTS["entries"]), *args, inference=inference, starts=1, max_steps=5, tol=0)
    assert enumerated(fitted, *args) == pytest.approx(fitted.bound().elbo)


@pytest.mark.parametrize("inference", ["em", "vae"])
def test_labels_under_obs_mask(inference):
    def model(x, labels, known):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(torch.tensor([0.4, 0.6])), obs=labels, obs_mask=known)
            pyro.sample("x", COMPONENTS["entries"](locations()[z]), obs=x)

    args = scores().nan_to_num(), torch.randint(2, (40,)), torch.rand(40) < 0.3
    fitted = fit(model, *args, inference=inference, starts=1, max_steps=5, tol=0)
    assert enumerated(fitted, *args) == pytest.approx(fitted.bound().elbo)


def test_sites_that_are_not_scored():
    def model(x):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(torch.tensor([0.4, 0.6])))
            centre = pyro.deterministic("centre", locations()[z], event_dim=1)
            pyro.sample("x", COMPONENTS["entries"](centre), obs=x)
            pyro.sample("ignored", dist.Normal(centre, 1.0).mask(False).to_event(1), obs=x)

    x = scores().nan_to_num()
    fitted = fit(model, x, starts=1)
    assert enumerated(fitted, x) == pytest.approx(fitted.log_likelihood)


@pytest.mark.parametrize("use", [lambda z: locations()[z], lambda z: (z[:, None] == 1) * locations()[1]])
def test_labels_with_nan_are_not_merely_masked(use):
    def model(x, labels):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(torch.tensor([0.4, 0.6])), obs=labels)
            pyro.sample("x", COMPONENTS["entries"](use(z)), obs=x)

    args = scores(), torch.tensor([0.0, 1.0, torch.nan, torch.nan]).repeat(10)
    fitted = fit(model, *args, starts=1)
    with pytest.raises(ValueError, match=r"site 'z'.*`obs_mask=`"):
        enumerated(fitted, *args)


@pytest.mark.usefixtures("float64")
def test_the_automatic_guide_draws_what_obs_mask_leaves_open():
    x, seen = scores().nan_to_num(), torch.rand(40) < 0.7
    model = mixture(COMPONENTS["entries"])
    guide, loss = AmortizedGuide(model), TraceEnum_ELBO(max_plate_nesting=1).loss
    masked = pyro.poutine.block(
        pyro.poutine.condition(model, {"x_unobserved": x}), hide=["x_unobserved"]
    )  # the same model without the gaps' site
    expected = loss(masked, pyro.poutine.block(guide, hide=["x_unobserved"]), x, seen)
    assert loss(model, guide, x, seen) == pytest.approx(expected)
