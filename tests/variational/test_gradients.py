"""The replayed ELBO has Pyro's value and Pyro's gradients, and gives way where a replay would be wrong."""

import random

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO, config_enumerate
from torch.distributions import constraints
from zoo import Autoencoder, bits, mixture, two_clumps, vae

from pyro_em.program import Call, record
from pyro_em.variational.elbo.batches import Batcher
from pyro_em.variational.elbo.layout import Layout
from pyro_em.variational.elbo.pair import Pair
from pyro_em.variational.guides.proposals import propose
from pyro_em.variational.loop.objective import Elbo
from pyro_em.variational.loop.weights import Weights
from pyro_em.variational.replay.capture import Captured

pytestmark = pytest.mark.usefixtures("float64")


def objective_of(model, guide, x):
    layout = Layout(record(Call(model, (x,))))
    pair = Pair(layout, propose(guide, layout))
    weights = Weights(pair.parameters, {}, (), torch.float64)
    return Elbo(pair, Batcher(layout, "arguments"), weights, list(weights.leaves))


def by_pyro(objective, loss, model, guide, x):
    """Pyro's bound and gradients, at the objective's own weights."""
    stored = [objective.pair.parameters[name].leaf for name in objective.weights.leaves]
    for leaf, own in zip(stored, objective.weights.leaves.values(), strict=True):
        leaf.detach().copy_(own)
        leaf.grad = None
    value = loss.loss_and_grads(model, guide, x)
    return -value, [-leaf.grad for leaf in stored]


def assert_same_as_pyro(model, guide, x, loss, replayed=True):
    objective = objective_of(model, guide, x)
    for seed in range(7):
        rows = torch.randperm(len(x))[: len(x) // 4]
        for leaf in objective.weights.leaves.values():
            leaf.detach().add_(0.1 * torch.randn_like(leaf))
        torch.manual_seed(seed)
        bound, _, *gradients = objective.gradients(rows)
        torch.manual_seed(seed)
        expected, slopes = by_pyro(objective, loss, model, guide, x[rows])
        assert float(bound) == pytest.approx(4 * expected, rel=1e-10)
        for gradient, slope in zip(gradients, slopes, strict=True):
            torch.testing.assert_close(gradient, 4 * slope, rtol=1e-8, atol=1e-9)
    assert objective.captured.dynamic != replayed


def class_guide(x):
    slopes = pyro.param("slopes", torch.tensor([-0.3, 0.2]))
    with pyro.plate("rows", len(x)):
        pyro.sample("z", dist.Categorical(logits=x[:, None] * slopes))


def test_closed_form_kl():
    pair = Autoencoder(torch.nn.Dropout(0.2))
    assert_same_as_pyro(pair.model, pair.guide, bits(64), TraceMeanField_ELBO())


def test_sampled_kl():
    def model(x):
        scale = pyro.param("scale", torch.tensor(1.0), constraint=constraints.positive)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.StudentT(4.0, 0.0, scale))
            pyro.sample("x", dist.Normal(z, 1.0), obs=x)

    def guide(x):
        slope = pyro.param("slope", torch.tensor([0.5, -0.2]))
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(slope[0] * x, slope[1].exp()))

    assert_same_as_pyro(model, guide, torch.randn(40), Trace_ELBO())


def test_states_summed_in_the_guide():
    assert_same_as_pyro(mixture, config_enumerate(class_guide), two_clumps(40), TraceEnum_ELBO(max_plate_nesting=1))


def test_states_summed_in_the_model():
    assert_same_as_pyro(config_enumerate(mixture), lambda x: None, two_clumps(40), TraceEnum_ELBO(max_plate_nesting=1))


def test_states_in_nested_plates():
    def model(x):
        table = pyro.param("table", torch.tensor([[0.7, 0.3], [0.2, 0.8]]), constraint=constraints.simplex)
        mean = pyro.param("mean", torch.tensor([-1.0, 1.0]))
        with pyro.plate("rows", len(x), dim=-2):
            kind = pyro.sample("kind", dist.Categorical(torch.tensor([0.4, 0.6])))
            with pyro.plate("items", 3, dim=-1):
                z = pyro.sample("z", dist.Categorical(table[kind]))
                pyro.sample("x", dist.Normal(mean[z], 1.0), obs=x)

    @config_enumerate
    def guide(x):
        slopes = pyro.param("slopes", torch.randn(3, 2))
        with pyro.plate("rows", len(x), dim=-2):
            kind = pyro.sample("kind", dist.Categorical(logits=x.sum(1)[:, None, None] * slopes[2]))
            with pyro.plate("items", 3, dim=-1):
                pyro.sample("z", dist.Categorical(logits=x[..., None] * slopes[kind]))

    assert_same_as_pyro(model, guide, torch.randn(24, 3), TraceEnum_ELBO(max_plate_nesting=2))


@pytest.mark.parametrize("read", [float, lambda total: total.tolist(), lambda total: total.numpy().item()])
def test_a_branch_on_a_latent_gives_way(read):
    def model(x):
        slope = pyro.param("slope", torch.tensor([1.0, -2.0]))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.StudentT(4.0, 0.0, 1.0))
            pyro.sample("x", dist.Normal(z * (slope[0] if read(z.detach().sum()) > 0 else slope[1]), 1.0), obs=x)

    def guide(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(pyro.param("shrink", torch.tensor(0.1)) * x, 1.0))

    assert_same_as_pyro(model, guide, torch.randn(40), Trace_ELBO(), replayed=False)


def test_a_branch_that_is_taken_late_is_still_taken():
    function = Captured(lambda x: [x * 2 if x.sum() > 0 else x * 3])
    for value in [1.0] * 30 + [-1.0, 2.0]:
        assert function(torch.tensor([value]))[0].item() == value * (2 if value > 0 else 3)
    assert not function.dynamic


def test_shapes_that_follow_values_are_guarded():
    function = Captured(lambda x: [torch.ones(len(x[x > 0])).sum()])
    counts = [function(torch.tensor(values))[0].item() for values in [[1.0, -1.0]] * 7 + [[1.0, 1.0]]]
    assert counts == [1] * 7 + [2]


def test_a_literal_that_is_written_to_starts_afresh():
    def add(x):
        total = torch.tensor([1.0, 2.0])
        total[:1] += x
        return [total]

    function = Captured(add)
    assert [function(torch.ones(1))[0].tolist() for _ in range(7)] == [[2.0, 2.0]] * 7
    assert not function.dynamic


def test_python_state_gives_way():
    calls = []

    def counting(x):
        calls.append(1)
        return [x * (len(calls) > 25)]

    def tossing(x):
        return [x * (random.random() < 0.99)]

    counted, tossed = Captured(counting, owners=[counting]), Captured(tossing)
    assert sum(counted(torch.ones(()))[0].item() for _ in range(30)) == 5
    assert sum(tossed(torch.ones(()))[0].item() for _ in range(3)) == 3 and tossed.dynamic


def test_the_model_runs_a_few_times_however_many_steps_there_are(monkeypatch):
    runs, run_model = [], Pair.run_model
    monkeypatch.setattr(Pair, "run_model", lambda *args: runs.append(1) or run_model(*args))
    pair = Autoencoder()
    vae(pair.model, bits(), guide=pair.guide, max_steps=400, tol=0)
    assert len(runs) < 25


def test_draws_without_gradients_are_scored_without_bias():
    """Eleven bits have too many states to list. The mean gradient is checked against its closed form."""

    def model(x):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Bernoulli(torch.full((11,), 0.3)).to_event(1))
            pyro.sample("x", dist.Normal(z.sum(-1), 2.0), obs=x)

    def guide(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Bernoulli(logits=pyro.param("logit", torch.tensor(0.5)).expand(11)).to_event(1))

    x = torch.full((500,), 2.0)
    objective = objective_of(model, guide, x)
    slopes = torch.stack([objective.gradients()[2] for _ in range(200)]) / len(x)
    logit = torch.tensor(0.5, requires_grad=True)
    q = dist.Bernoulli(logits=logit)
    exact = -((11 * q.mean - 2) ** 2 + 11 * q.variance) / 8 - 11 * torch.distributions.kl_divergence(
        q, dist.Bernoulli(0.3)
    )
    error = slopes.std() / len(slopes) ** 0.5
    assert error < 0.05 and abs(slopes.mean() - torch.autograd.grad(exact, logit)[0]) < 4 * error


def test_large_float32_products_match():
    torch.set_default_dtype(torch.float32)
    layer = torch.nn.Linear(300, 200)

    def gradients(x):
        return list(torch.autograd.grad(layer(x).tanh().sum(), list(layer.parameters())))

    function = Captured(gradients, list(layer.parameters()))
    for _ in range(4):
        x = torch.randn(128, 300)
        torch.testing.assert_close(function(x), gradients(x), rtol=1e-3, atol=1e-3)
    assert not function.dynamic


def hmm(y):
    moves = pyro.param("moves", torch.tensor([[0.8, 0.2], [0.3, 0.7]]), constraint=constraints.simplex)
    with pyro.plate("series", len(y)):
        z = pyro.sample("z_0", dist.Categorical(moves[0]))
        for t in pyro.markov(range(1, y.shape[1])):
            z = pyro.sample(f"z_{t}", dist.Categorical(moves[z]))
            pyro.sample(f"y_{t}", dist.Normal(2.0 * z - 1, 1.0), obs=y[:, t])


def hmm_guide(y):
    logits, z = pyro.param("logits", torch.tensor([[0.5, 0.0], [0.0, 0.5]])), 0
    with pyro.plate("series", len(y)):
        for t in pyro.markov(range(y.shape[1])):
            z = pyro.sample(f"z_{t}", dist.Categorical(logits=logits[z] + y[:, t, None] * torch.tensor([-0.5, 0.5])))


def test_a_short_chain_is_summed_out_and_a_long_one_is_drawn():
    y, exact = torch.randn(400, 12), TraceEnum_ELBO(max_plate_nesting=1)
    assert len(objective_of(hmm, hmm_guide, y[:, :3]).pair.grid.guided) == 3
    objective = objective_of(hmm, hmm_guide, y)
    assert objective.pair.grid.size == 1
    bound, _, *gradients = (torch.stack(same) for same in zip(*(objective.gradients() for _ in range(60)), strict=True))
    expected, slopes = by_pyro(objective, exact, hmm, config_enumerate(hmm_guide), y)
    assert not objective.captured.dynamic
    for draws, value in zip([bound, *gradients], [expected, *slopes], strict=True):
        assert ((draws.mean(0) - value).abs() < 4 * draws.std(0) / 60**0.5).all()


def test_a_replay_keeps_the_views_that_change_a_value():
    def function(x):
        z = torch.complex(x, x + 1)
        return [(z * z.conj()).real, x[None].squeeze(0) * 2, x.view(2, 2).T.sum(0), x[1:] - x[:-1]]

    captured = Captured(function)
    for x in torch.randn(4, 4):
        torch.testing.assert_close(list(captured(x.clone())), function(x))
    assert not captured.dynamic
