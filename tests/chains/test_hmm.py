"""Hidden Markov models beside hmmlearn, and on hard inputs."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hmmlearn import hmm
from scipy.special import logsumexp
from torch.distributions import constraints

import pyro_em

pytestmark = pytest.mark.usefixtures("float64")
START, MOVES = torch.tensor([0.5, 0.3, 0.2]).double(), 0.1 + 0.7 * torch.eye(3).double()
START = START / START.sum()


def simplex(name, value):
    return pyro.param(name, value.clone(), constraint=constraints.simplex)


def normal(locs=(-1.0, 0.5, 2.0), sd=1.0):
    loc = pyro.param("loc", torch.tensor(locs))
    return lambda state: dist.Normal(
        loc[state], pyro.param("sd", torch.full_like(loc, sd), constraints.positive)[state]
    )


def symbols():
    probs = simplex("probs", torch.tensor([[4.0, 3, 2, 1], [1, 2, 3, 4], [1, 4, 4, 1]]) / 10)
    return lambda state: dist.Categorical(probs[state])


def counts():
    rates = pyro.param("rates", torch.tensor([1.0, 3.0, 7.0]), constraints.positive)
    return lambda state: dist.Poisson(rates[state])


def loop(emission, start=START, moves=MOVES):
    def model(y):
        probs, transition, emit = simplex("start", start), simplex("moves", moves), emission()
        with pyro.plate("series", len(y)):
            for t in pyro.markov(range(y.shape[1])):
                state = pyro.sample(f"state_{t}", dist.Categorical(probs))
                pyro.sample(f"y_{t}", emit(state), obs=y[:, t])
                probs = transition[state]

    return model


def whole(emission, start=START, moves=MOVES):
    def model(y):
        pyro.sample("y", dist.DiscreteHMM(start.log(), simplex("moves", moves).log(), emission()(slice(None))), obs=y)

    return model


def series(emission, lengths, seed=0):
    pyro.set_rng_seed(seed)
    with pyro.get_param_store().scope(), torch.no_grad():
        y = dist.DiscreteHMM(START.log(), MOVES.log(), emission()(slice(None)), duration=max(lengths)).sample(
            [len(lengths)]
        )
    return y.double().masked_fill(torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None], torch.nan)


def reference(log_start, log_moves, scores):
    """The log-likelihood, posterior and expected moves of one series, all in logarithms."""
    ahead, behind = [log_start + scores[0]], [np.zeros(len(log_start))]
    for now, later in zip(scores[1:], scores[:0:-1], strict=True):
        ahead.append(logsumexp(ahead[-1][:, None] + log_moves, 0) + now)
        behind.append(logsumexp(log_moves + later + behind[-1], 1))
    total = logsumexp(ahead[-1])
    return total, np.exp(np.array(ahead) + behind[::-1] - total)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:hmmlearn")  # its own use of NumPy
@pytest.mark.parametrize("emission", [normal, symbols, counts])
def test_steps_equal_hmmlearns(emission):
    lengths = [40, 1, 17, 33, 2]
    y = series(emission, lengths)
    options = {"n_iter": 1, "init_params": "", "tol": 0}
    if emission is normal:
        peer = hmm.GaussianHMM(3, covars_prior=0, min_covar=0, **options)
        peer.means_, peer.covars_ = np.array([[-1.0], [0.5], [2.0]]), np.ones((3, 1))
    elif emission is symbols:
        peer = hmm.CategoricalHMM(3, **options)
        peer.emissionprob_ = np.array([[4.0, 3, 2, 1], [1, 2, 3, 4], [1, 4, 4, 1]]) / 10
    else:
        peer = hmm.PoissonHMM(3, **options)
        peer.lambdas_ = np.array([[1.0], [3.0], [7.0]])
    peer.startprob_, peer.transmat_ = START.numpy(), (MOVES / MOVES.sum(1, keepdim=True)).numpy()
    flat = y[~y.isnan()][:, None].numpy().astype(float if emission is normal else int)
    em = pyro_em.ExactEM(loop(emission))
    for _ in range(6):
        assert -em.step(y) == pytest.approx(peer.score(flat, lengths), abs=1e-8)
        peer.fit(flat, lengths)
        theirs = {"start": peer.startprob_, "moves": peer.transmat_}
        if emission is normal:
            theirs |= {"loc": peer.means_[:, 0], "sd": peer.covars_[:, 0, 0] ** 0.5}
        else:
            theirs |= {"probs": peer.emissionprob_} if emission is symbols else {"rates": peer.lambdas_[:, 0]}
        for name, value in theirs.items():
            np.testing.assert_allclose(pyro.param(name).detach(), value, atol=1e-8, rtol=0)


@pytest.mark.parametrize(
    ("stay", "sd"), [(0.8, 1.0), (0.99, 4.0), (0.9999, 30.0), (1.0, 1.0)], ids=["forgets", "slow", "slower", "never"]
)
def test_a_long_series_is_exact_however_slowly_it_forgets(stay, sd):
    moves = (1 - stay) / 3 + stay * torch.eye(3)
    y = series(normal, [1500])[0]
    model = whole(lambda: normal(sd=sd), moves=moves)
    scores = dist.Normal(torch.tensor([-1.0, 0.5, 2.0]), sd).log_prob(y[:, None]).numpy()
    total, posterior = reference((START @ moves).log().numpy(), moves.log().numpy(), scores)
    em = pyro_em.ExactEM(model)
    assert -em.evaluate_loss(y) == pytest.approx(total, abs=1e-8)
    np.testing.assert_allclose(em.e_step(y)["y"].probs, posterior, atol=1e-9)
    em.m_step()
    used = posterior.sum(0) > 1e-6
    np.testing.assert_allclose(pyro.param("loc").detach()[used], (y.numpy() @ posterior)[used] / posterior.sum(0)[used])


@pytest.mark.parametrize("lengths", [[1], [5, 1, 9]])
def test_a_series_of_length_one(lengths):
    y, row = series(normal, lengths), lengths.index(1)
    expected = START * dist.Normal(torch.tensor([-1.0, 0.5, 2.0]), 1.0).log_prob(y[row, 0]).exp()
    posterior = pyro_em.ExactEM(loop(normal)).e_step(y)["state_0"]
    torch.testing.assert_close(posterior.probs[row], expected / expected.sum())


def test_a_state_that_is_never_visited():
    with pytest.warns(pyro_em.FitWarning, match=r"components \[2\] of 'state' are empty"):
        fit = pyro_em.fit(loop(lambda: normal((-1.0, 1.0, 500.0))), series(normal, [60, 50]), starts=1)
    torch.testing.assert_close(fit.params["moves"].sum(1), torch.ones(3))
    assert fit.params["loc"][2] == 500 and "empty" in fit.status


@pytest.mark.parametrize("write", [loop, whole])
def test_a_contradiction_of_a_thousand_nats(write):
    moves, start = 0.5 * (torch.eye(6) + torch.eye(6).roll(1, 1)), torch.eye(6)[0]
    locs, sd = torch.arange(6.0), (4.5 / 1000) ** 0.5
    y = torch.tensor([[0.0, 0, 1, 1, 4, 1, 2, 2, 3, 4, 5, 0]])
    scores = dist.Normal(locs, sd).log_prob(y[0, :, None]).numpy()
    first = start if write is loop else start @ moves
    total, expected = reference(first.log().numpy(), moves.log().numpy(), scores)
    em = pyro_em.ExactEM(write(lambda: normal(locs.tolist(), sd), start, moves))
    assert -em.evaluate_loss(y) == pytest.approx(total, abs=1e-8) and total < -500
    found = torch.cat([each.probs.reshape(-1, 6) for each in em.e_step(y).values()])
    np.testing.assert_allclose(found, expected, atol=1e-10)
    with pytest.warns(pyro_em.FitWarning):
        fit = pyro_em.fit(em.model, y, starts=1, max_steps=3, fixed=["sd"])
    assert torch.equal(fit.params["moves"][moves == 0], torch.zeros(24))


def test_order_and_padding_do_not_matter():
    y = series(normal, [80, 35, 60, 1])
    fits = [
        pyro_em.fit(loop(normal), data, starts=1, tol=1e-10)
        for data in (y, y[[2, 3, 0, 1]], torch.nn.functional.pad(y, (0, 25), value=torch.nan))
    ]
    for other in fits[1:]:
        assert other.log_likelihood == pytest.approx(fits[0].log_likelihood, abs=1e-8)
        torch.testing.assert_close(other.params, fits[0].params, atol=1e-4, rtol=0)


def test_weights_repeat_series():
    y = series(counts, [30, 12, 20])
    weighted = pyro_em.fit(loop(counts), y, weights=[2, 0, 1], starts=1, tol=1e-10)
    torch.testing.assert_close(
        weighted.params, pyro_em.fit(loop(counts), y[[0, 0, 2]], starts=1, tol=1e-10).params, atol=1e-4, rtol=0
    )


def test_five_million_steps_do_not_underflow():
    y = torch.randint(4, (5_000_000,), generator=torch.Generator().manual_seed(0))
    peer = hmm.CategoricalHMM(3, implementation="scaling")
    moves = MOVES / MOVES.sum(1, keepdim=True)
    peer.startprob_, peer.transmat_ = (START @ moves).numpy(), moves.numpy()
    peer.emissionprob_ = np.array([[4.0, 3, 2, 1], [1, 2, 3, 4], [1, 4, 4, 1]]) / 10
    assert -pyro_em.ExactEM(whole(symbols)).step(y) == pytest.approx(peer.score(y[:, None].numpy()), rel=1e-10)


@pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")
@pytest.mark.parametrize("write", [loop, whole])
def test_symbols_that_training_never_saw(write):
    y = series(symbols, [30, 30]).clamp(max=2).long()
    fit = pyro_em.fit(write(symbols), y, starts=1, max_steps=5)
    new = y.clone()
    new[1, 7] = 3
    assert fit.score(new, pointwise=True).tolist() == [pytest.approx(fit.score(y[:1])), -torch.inf]
    assert fit.score(new) == -torch.inf
    new[1, 7] = 4
    with pytest.raises(ValueError, match=r"site 'y.*row 1"):
        fit.score(new)
