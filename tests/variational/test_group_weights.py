"""In long data a weight repeats its group, as under EM."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from torch.distributions import constraints
from zoo import em, vae

from pyro_em.program import Call, record
from pyro_em.variational.elbo.batches import Batcher
from pyro_em.variational.elbo.layout import Layout
from pyro_em.variational.elbo.pair import Pair, Way
from pyro_em.variational.elbo.picks import centre
from pyro_em.variational.guides.proposals import propose

pytestmark = pytest.mark.usefixtures("float64")
COUNTS = torch.tensor([5, 0, 1, 2, 1, 1])


def observe(loc, y):
    with pyro.plate("entries", len(y)):
        pyro.sample("y", dist.Normal(loc, pyro.param("sd", torch.tensor(1.0), constraint=constraints.positive)), obs=y)


def effect():
    spread = pyro.param("spread", torch.tensor(1.0), constraint=constraints.positive)
    return dist.Normal(pyro.param("mean", torch.tensor(0.0)), spread)


def in_a_plate(group, y, size=6):
    with pyro.plate("groups", size):
        u = pyro.sample("u", effect())
    observe(u[group], y)


def as_a_vector(group, y, size=6):
    observe(pyro.sample("u", effect().expand([size]).to_event(1))[group], y)


def classes(group, y, size=6):
    with pyro.plate("groups", size):
        z = pyro.sample("z", dist.Categorical(torch.ones(2) / 2))
    observe(pyro.param("means", torch.tensor([-1.0, 1.0]))[z[group]], y)


def data():
    torch.manual_seed(0)
    y = torch.tensor([3.0, -9.0, -1.0, 0.5, -2.0, 1.0])[:, None] + 0.5 * torch.randn(6, 4)
    repeated = torch.arange(10).repeat_interleave(4), y.repeat_interleave(COUNTS, 0).flatten(), 10
    return (torch.arange(6).repeat_interleave(4), y.flatten()), repeated


@pytest.mark.parametrize(
    ("model", "options"),
    [(in_a_plate, {"starts": 1}), (as_a_vector, {"inference": "variational_em"}), (classes, {"starts": 1})],
)
def test_the_fit_is_that_of_the_repeated_groups(model, options):
    args, repeated = data()
    fit, exact = vae(model, *args, weights=COUNTS, **options), em(model, *repeated)
    assert fit.log_likelihood == pytest.approx(exact.log_likelihood, abs=0.05)
    assert fit.history.elbo.iloc[-1] == pytest.approx(exact.log_likelihood, abs=0.1)
    assert fit.bound().reconstruction == pytest.approx(exact.bound().reconstruction, abs=0.7)


@pytest.mark.parametrize("automatic", [False, True])
def test_the_terms_of_a_users_guide_on_a_minibatch(automatic):
    def own(group, y):
        with pyro.plate("groups", 6):
            pyro.sample("u", dist.Normal(torch.zeros(6), 0.1))

    (group, y), rows = data()[0], torch.tensor([0, 5, 13, 14])
    layout = Layout(record(Call(in_a_plate, (group, y))), COUNTS.double())
    guide = AutoNormal(in_a_plate, init_loc_fn=pyro.infer.autoguide.init_to_feasible) if automatic else own
    pair = Pair(layout, propose(guide, layout))
    bound = pair.evaluate(pair.initial, Batcher(layout, "arguments")(rows), Way(pick=centre)).bound()
    torch.testing.assert_close(bound.rows, COUNTS[group[rows]] * dist.Normal(0.0, 1.0).log_prob(y[rows]))
    # log q − log p at the centre, or the KL in closed form.
    each = torch.tensor(10.0).log() + (0.0 if automatic else (0.01 - 1) / 2)
    torch.testing.assert_close(bound.shared, -COUNTS.sum() * each)


def test_what_cannot_count_each_group_is_refused():
    args = data()[0]
    with pytest.raises(ValueError, match="all the groups together"):
        vae(in_a_plate, *args, weights=COUNTS, guide=AutoMultivariateNormal(in_a_plate))
    with pytest.raises(ValueError, match="Drop `loss`"):
        vae(in_a_plate, *args, weights=COUNTS, loss=Trace_ELBO())
