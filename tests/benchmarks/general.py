"""The general path, where no statistics apply, against a step of Pyro's SVI with `TraceEnum_ELBO`."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, TraceEnum_ELBO, config_enumerate
from timing import header, line, medians, ms

import pyro_em
from pyro_em.planning import curvature, sources


def students(x):
    weights = pyro.param("weights", torch.ones(3) / 3, constraint=dist.constraints.simplex)
    locs = pyro.param("locs", torch.tensor([-2.0, 0.0, 2.0]))
    scales = pyro.param("scales", torch.ones(3), constraint=dist.constraints.positive)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("x", dist.StudentT(4.0, locs[z], scales[z]), obs=x)


def nested(x):
    weights = pyro.param("weights", torch.ones(2) / 2, constraint=dist.constraints.simplex)
    table = pyro.param("table", torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]]), constraint=dist.constraints.simplex)
    locs = pyro.param("locs", torch.tensor([-2.0, 0.0, 2.0]))
    with pyro.plate("groups", len(x) // 10, dim=-2):
        kind = pyro.sample("kind", dist.Categorical(weights))
        with pyro.plate("members", 10, dim=-1):
            z = pyro.sample("z", dist.Categorical(table[kind]))
            pyro.sample("x", dist.Logistic(locs[z], 1.0), obs=x.view(-1, 10))


def passes_in(step):
    """Each evaluation of the rows' density counts as a pass, and so does each product with a Hessian."""
    count, originals = [0], (sources.Density.forms, curvature.hessian_times)

    def counted(function):
        def call(*args, **options):
            count[0] += 1
            return function(*args, **options)

        return call

    sources.Density.forms, curvature.hessian_times = map(counted, originals)
    step()
    sources.Density.forms, curvature.hessian_times = originals
    return count[0]


def compare(model, rows):
    x = torch.randn(rows) + 3 * torch.randint(-1, 2, (rows,))
    pyro.clear_param_store()
    em = pyro_em.ExactEM(model)
    elbo = TraceEnum_ELBO(max_plate_nesting=2)
    svi = SVI(config_enumerate(model), lambda x: None, pyro.optim.Adam({"lr": 0.0}), elbo)
    assert abs(em.evaluate_loss(x) / svi.step(x) - 1) < 1e-9
    start = {name: leaf.detach().clone() for name, leaf in pyro.get_param_store().named_parameters()}

    def step():
        for name, leaf in pyro.get_param_store().named_parameters():
            leaf.data.copy_(start[name])
        em.step(x)

    passes, times = passes_in(step), medians({"ours": step, "pyro": lambda: svi.step(x)}, calls=3)
    each = times["ours"] / passes
    line(
        f"{model.__name__}, {rows:,} rows",
        ms(times["ours"]),
        str(passes),
        ms(each),
        ms(times["pyro"]),
        f"{times['pyro'] / each:.1f}×",
    )


def main():
    torch.set_default_dtype(torch.float64)
    header("General path", "`ExactEM.step`", "Passes", "A pass", "Pyro's step", "Ratio")
    for model in (students, nested):
        for rows in (500, 100_000):
            compare(model, rows)
    torch.set_default_dtype(torch.float32)
