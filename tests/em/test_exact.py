"""`ExactEM` reuses its plan, and must never outlive the model, the data or the store."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import enumerated_loss, mixture, positive, real, two_clusters

from pyro_em import ExactEM
from pyro_em.em import exact

pytestmark = pytest.mark.usefixtures("float64")

normals = mixture(lambda z: dist.Normal(real("locs", [-1.0, 0.5])[z], positive("sds", [1.0, 2.0])[z]))


def step_is_pyros_loss(em, *args):
    expected = enumerated_loss(em.model, *args).item()
    return em.step(*args) == pytest.approx(expected, rel=1e-12)


def test_the_plan_is_made_once(monkeypatch):
    plans, make_plan = [], exact.make_plan
    monkeypatch.setattr(exact, "make_plan", lambda program: plans.append(program) or make_plan(program))
    em, x = ExactEM(normals), two_clusters(2000)
    for data in (x, x, x.clone(), x.numpy()):
        em.step(data)
    assert len(plans) == 1


@pytest.mark.parametrize("rows", [20, 5000])
def test_data_changed_in_place_between_steps(rows):
    em, x = ExactEM(normals), two_clusters(rows)
    assert step_is_pyros_loss(em, x)
    x.numpy()[rows // 2] += 1  # unseen by torch's version counter
    assert step_is_pyros_loss(em, x)
    assert step_is_pyros_loss(em, x[:-1])


def test_data_and_settings_in_a_closure():
    state = {"x": two_clusters(2000), "sd": 1.0}

    def model():
        mixture(lambda z: dist.Normal(real("locs", [-1.0, 0.5])[z] * 1.0, state["sd"]))(state["x"])

    em = ExactEM(model)
    for change in ({}, {"sd": 2.0}, {"x": two_clusters(2000, seed=1)}):
        state |= change
        assert step_is_pyros_loss(em)


def test_the_store_changed_between_steps():
    em, x = ExactEM(normals), two_clusters()
    first = em.step(x)
    pyro.param("locs").unconstrained().data.numpy()[0] = -3
    assert step_is_pyros_loss(em, x)
    pyro.get_param_store()["sds"] = torch.tensor([3.0, 1.0])
    assert step_is_pyros_loss(em, x)
    pyro.clear_param_store()
    assert em.step(x) == first


def test_a_branch_that_a_parameter_crosses_on_the_way():
    model = mixture(lambda z: dist.Normal(real("locs", [-0.5, 0.5])[z], 1.0 if pyro.param("locs")[1] < 1 else 0.9))
    em, x = ExactEM(model), two_clusters(50)
    assert all(step_is_pyros_loss(em, x) for _ in range(4)) and pyro.param("locs")[1] > 1


def test_a_module_sees_each_step():
    line = torch.nn.Linear(1, 1).float()

    def model(x, y):
        pyro.module("line", line)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(line(x)[:, 0], 1.0), obs=y)

    x = torch.randn(30, 1)
    ExactEM(model).step(x, 2 * x[:, 0] + 1)
    assert (line.weight.item(), line.bias.item()) == pytest.approx((2, 1))


def test_an_m_step_needs_an_e_step():
    with pytest.raises(RuntimeError, match="e_step"):
        ExactEM(normals).m_step()
