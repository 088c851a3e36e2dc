"""Online EM: `batch_size` in `fit`, and `ExactEM` on a plate that subsamples."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import (
    POSITIVE,
    abilities,
    counts,
    data,
    factors,
    gammas,
    known_errors,
    largest_difference,
    markov,
    mixture,
    parts,
    priors,
    raters,
    regression,
    shrink,
)
from torch.distributions.constraints import unit_interval

from pyro_em import ExactEM, FitWarning, IntractableError, fit
from pyro_em.scale import stream

pytestmark = pytest.mark.filterwarnings("ignore:the fit did not converge")


def standard_distance(params, full):
    errors = full.standard_errors
    return max(float(((value - params[name]).abs() / errors[name]).max()) for name, value in full.params.items())


@pytest.mark.parametrize("model", [mixture, priors, raters, regression, gammas, counts, markov, factors, abilities])
def test_minibatches_and_then_full_passes_reach_the_same_maximum(model):
    arrays = data(model)
    found, full = (fit(model, *arrays, starts=1, tol=1e-9, seed=0, batch_size=size) for size in (150, None))
    assert found.converged
    assert "steps on minibatches" in found.status or model is abilities  # whose status is that of its last grid
    assert largest_difference(found.params, full.params) < 1e-4
    assert found.history["objective"].iloc[-1] == pytest.approx(full.history["objective"].iloc[-1], abs=1e-7)


@pytest.mark.parametrize("model", [mixture, priors, counts])
@pytest.mark.parametrize("on_disk", [False, True])
def test_one_pass_over_sorted_rows_comes_within_the_standard_errors(model, on_disk, monkeypatch, tmp_path):
    arrays = data(model, 20_000)
    full, one_step = fit(model, *arrays, starts=1, seed=0), fit(model, *arrays, starts=1, seed=0, max_steps=1)
    if on_disk:
        shrink(monkeypatch.setattr, sample=True)
        monkeypatch.setattr("pyro_em.scale.reference.CHUNK_BYTES", 2**17)
        for number, array in enumerate(arrays):
            np.save(tmp_path / f"{number}.npy", array)
        arrays = [np.load(path, mmap_mode="r") for path in sorted(tmp_path.iterdir())]
    found = fit(model, *arrays, starts=1, seed=0, batch_size=200, max_steps=100)
    assert len(found.history) == 101
    assert standard_distance(found.params, full) < 3 < standard_distance(one_step.params, full)


def test_a_sorted_stream_still_ends_at_the_maximum(monkeypatch):
    shrink(monkeypatch.setattr, sample=True)
    (x,) = data(mixture)
    found = fit(mixture, batches=parts([x], 4), batch_size=100, seed=0)
    assert found.log_likelihood == pytest.approx(fit(mixture, x, seed=0).log_likelihood, abs=1e-5)


def test_a_generator_gets_one_pass(monkeypatch, tmp_path):
    y = np.random.default_rng(0).permutation(data(priors, 20_000)[0])
    full = fit(priors, y, seed=0)
    assert fit(priors, batches=iter(parts([y], 40)), batch_size=5000, seed=0).converged  # it fits in memory
    shrink(monkeypatch.setattr)
    found = fit(priors, batches=iter(parts([y], 40)), batch_size=500, seed=0)
    assert standard_distance(found.params, full) < 3
    assert not found.converged and "not computed, 20000 rows" in str(found)
    with pytest.raises(ValueError, match=r"`log_likelihood` needs .* a part at a time .* `fit.score"):
        found.log_likelihood  # noqa: B018
    with pytest.warns(FitWarning, match="Shuffle the rows"):
        fit(priors, batches=iter(parts([np.sort(y)], 40)), batch_size=5000)
    with pytest.raises(ValueError, match="cannot be resumed"):
        fit(priors, batches=iter(parts([y], 40)), batch_size=250, checkpoint=tmp_path / "fit.pt")


def test_a_generator_whose_constants_or_shapes_change_is_refused(monkeypatch):
    shrink(monkeypatch.setattr)
    (y,) = data(priors)
    for last, cause in ((y + 9, 9.0), "argument 1"), ((y[:, None], 0.0), "the shapes of its rows"):
        with pytest.raises(ValueError, match=f"from row 1500 the stream differs from its head in {cause}"):
            fit(lambda y, shift: priors(y - shift), batches=iter([(y, 0.0), last]), batch_size=800)


def test_a_generator_that_outgrows_its_parameters_says_why(monkeypatch):
    shrink(monkeypatch.setattr)
    with pytest.raises(ValueError, match="later rows bring new codes"):
        fit(raters, batches=iter(parts(data(raters), 10)), batch_size=100)
    with pytest.raises(ValueError, match=r"in later rows, site 'y' uses .* iterated again"):
        fit(known_errors, batches=iter(parts(data(known_errors), 10)), batch_size=100)


def two_classes(y, **plate):
    loc = pyro.sample("loc", dist.Normal(torch.tensor([-1.0, 1.0]), 0.1).to_event(1))
    sd = pyro.param("sd", torch.full((2,), 2.0), constraint=POSITIVE)
    with pyro.plate("rows", plate.pop("size", len(y)), **plate) as rows:
        z = pyro.sample("z", dist.Bernoulli(0.4)).long()
        pyro.sample("y", dist.Normal(loc[z], sd[z]), obs=y if len(y) == len(rows) else y[rows])


def test_minibatches_through_the_plate_of_a_model_that_holds_its_data():
    y = torch.tensor(data(priors)[0])
    found = fit(lambda: two_classes(y), batch_size=100, seed=0)
    assert "15 steps on minibatches" in found.status
    assert found.log_likelihood == pytest.approx(fit(two_classes, y, seed=0).log_likelihood, abs=0.01)


def test_rows_that_cannot_be_taken_apart_are_refused():
    (y,) = data(priors)
    with pytest.raises(ValueError, match="depends on the other rows"):
        fit(lambda y: priors(y - y.mean()), y, batch_size=100)
    with pytest.raises(ValueError, match="drop `batch_size`"):
        fit(lambda: priors(torch.tensor(y)), batch_size=100)


def stored():
    return {name: value.detach() for name, value in pyro.get_param_store().items()}


@pytest.mark.parametrize("way", ["subsample_size", "subsample", "handed"])
def test_exact_em_on_subsamples_settles_near_the_maximum(way):
    y = torch.tensor(data(priors)[0])
    full, em, path = fit(two_classes, y, seed=0), ExactEM(two_classes), []
    for _ in range(200):
        rows = torch.randperm(len(y))[:50]
        if way == "handed":
            em.step(y[rows], size=len(y), subsample_size=50)
        else:
            em.step(y, **{way: 50 if way == "subsample_size" else rows})
        path.append(stored())
    # An M-step on each minibatch alone would be √30 standard errors off, and move by as much at every step.
    assert standard_distance(path[-1], full) < 3.5
    assert largest_difference(path[-1], path[-2]) < 0.03
    assert em.evaluate_loss(y) == pytest.approx(-full.history["objective"].iloc[-1], abs=10)


def test_exact_em_on_subsamples_with_a_rare_rater_and_terms_that_differ_by_row():
    def model(rater, x, y):
        level, slope = pyro.param("level", torch.tensor(0.0)), pyro.param("slope", torch.tensor(0.0))
        bias = pyro.param("bias", torch.zeros(4))
        with pyro.plate("rows", len(y), subsample_size=100) as rows:
            pyro.sample("x", dist.Normal(bias[rater[rows]], 1.0), obs=x[rows])
            pyro.sample("y", dist.Poisson((level + slope * x[rows]).exp()), obs=y[rows])

    rng = np.random.default_rng(0)
    rater = rng.choice(4, 1500, p=[0.5, 0.3, 0.19, 0.01])
    x = rng.normal(rater)
    arrays = [torch.tensor(array) for array in (rater, x, rng.poisson(np.exp(0.5 + 0.3 * x)))]
    full, em = fit(model, *arrays), ExactEM(model)
    for _ in range(120):
        em.step(*arrays)
    assert standard_distance(stored(), full) < 3


@pytest.mark.parametrize("groups", [20, 25])
def test_subsamples_that_with_a_row_for_each_group_are_as_many_as_the_data(groups):
    group = torch.arange(30) % groups
    y = 1.0 + group / groups

    def model(size=None):
        loc = pyro.param("loc", torch.zeros(groups))
        with pyro.plate("rows", 30, subsample_size=size):
            own, seen = (pyro.subsample(column, event_dim=0) for column in (group, y))
            pyro.sample("y", dist.Normal(loc[own], 1.0), obs=seen)

    assert torch.allclose(fit(model, batch_size=10, seed=0).params["loc"].float(), y[:groups].float())
    em = ExactEM(model)
    for _ in range(200):
        em.step(10)
    assert (stored()["loc"] - y[:groups]).abs().max() < 0.1


@pytest.mark.parametrize("by_indices", [False, True])
def test_exact_em_on_minibatches_with_gaps_in_a_label(by_indices):
    def model(label, y, **plate):
        loc, share = pyro.param("loc", torch.tensor([-1.0, 1.0])), pyro.param("share", torch.tensor(0.5), unit_interval)
        with pyro.plate("rows", 1500, **plate):
            z = pyro.sample("z", dist.Bernoulli(share), obs=label).long()
            pyro.sample("y", dist.Normal(loc[z], 1.0), obs=y)

    y = torch.tensor(data(priors)[0])
    label = torch.where(torch.arange(1500) % 10 == 0, (y > 0).double(), torch.nan)
    em, path = ExactEM(model), []
    for _ in range(80):
        rows = torch.randperm(1500)[:50]
        em.step(label[rows], y[rows], **({"subsample": rows} if by_indices else {"subsample_size": 50}))
        path.append(stored()["loc"])
    assert torch.stack(path[-20:]).diff(dim=0).abs().max() < 0.1
    assert standard_distance(stored(), fit(model, label, y, seed=0)) < 3.5


def test_a_minibatch_under_a_latent_that_ties_the_rows_is_refused():
    def model(y):
        z = pyro.sample("z", dist.Bernoulli(0.5))
        with pyro.plate("rows", 1000, subsample_size=len(y)):
            pyro.sample("y", dist.Normal(pyro.param("loc", torch.tensor(0.0)) + z, 1.0), obs=y)

    with pytest.raises(IntractableError, match="'z' lies outside a subsampled plate"):
        ExactEM(model).step(torch.randn(10))


def test_every_stretch_of_a_round_has_its_share_of_a_sorted_file(monkeypatch, tmp_path):
    shrink(monkeypatch.setattr, sample=True)
    monkeypatch.setattr(stream, "_STRIPES", 3)
    np.save(tmp_path / "y.npy", np.arange(10_000.0))
    found = fit(priors, np.load(tmp_path / "y.npy", mmap_mode="r"), starts=1, max_steps=0)
    rows = [chunk.places for (chunk,) in found._stream._shares(100)]
    assert torch.equal(torch.cat(rows).sort().values, torch.arange(10_000))
    for half in rows[:50], rows[50:]:
        assert torch.histc(torch.cat(half).double(), 10, 0, 10_000).sub(500).abs().max() < 70
