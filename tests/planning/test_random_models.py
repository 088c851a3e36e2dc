"""Seeded random models, against brute force and against the general path."""

import random

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from oracle import brute_force
from pyro import poutine
from pyro.ops.indexing import Vindex
from torch.distributions import constraints

import pyro_em
from pyro_em.planning import make_plan
from pyro_em.program import Call, record

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")]

# For each domain, ways to write a parameter: its constraint, and the map that follows.
WORDINGS = {
    "real": [(constraints.real, lambda x: x), (constraints.real, lambda x: 2 * x - 1)],
    "positive": [
        (constraints.positive, lambda x: x),
        (constraints.real, torch.exp),
        (constraints.real, F.softplus),
        (constraints.positive, torch.sqrt),
    ],
    "unit": [(constraints.unit_interval, lambda x: x), (constraints.real, torch.sigmoid)],
    "simplex": [
        (constraints.simplex, lambda x: x),
        (constraints.real, lambda x: x.softmax(-1)),
        (constraints.positive, lambda x: x / x.sum(-1, keepdim=True)),
    ],
}
FAMILIES = [
    (dist.Normal, ["real", "positive"]),
    (dist.LogNormal, ["real", "positive"]),
    (dist.Laplace, ["real", "positive"]),
    (dist.Poisson, ["positive"]),
    (dist.Exponential, ["positive"]),
    (dist.Bernoulli, ["unit"]),
    (lambda probs: dist.Binomial(4, probs), ["unit"]),
    (dist.Categorical, ["simplex"]),
]
COLUMNS = 2


class RandomModel:
    """Latents outside the rows, in them and in their columns, each used by some later sites."""

    def __init__(self, seed):
        self.choose = choose = random.Random(seed)
        torch.manual_seed(seed)
        depths = choose.choice([[1], [1], [1, 1], [0, 1], [1, 2], [2], [0], []])
        self.latents, self.sites, self.declared = [], [], []
        for index, depth in enumerate(depths):
            states = choose.choice([2, 3]) if len(depths) == 1 and depth < 2 else 2
            self.sites.append((f"z{index}", depth, dist.Categorical, [self.table("simplex", depth, states)], False))
            self.latents.append((f"z{index}", depth, states))
        for index in range(choose.randint(1, 3)):
            depth, (family, domains) = choose.choice([1, 2]), choose.choice(FAMILIES)
            self.sites.append(
                (
                    f"x{index}",
                    depth,
                    family,
                    [self.table(domain, depth, 3) for domain in domains],
                    choose.random() < 0.4,
                )
            )

    def table(self, domain, depth, width):
        """A function from the latents and the column to an argument."""
        choose = self.choose
        parents = [(name, states) for name, own, states in self.latents if own <= depth and choose.random() < 0.8]
        parents += [("column", COLUMNS)] * (depth == 2 and choose.random() < 0.5)
        shape = (*(states for _, states in parents), *[width] * (domain == "simplex"))
        earlier = [item for item in self.declared if item[0] == (domain, shape)]
        if earlier and choose.random() < 0.5:  # a parameter used by two sites
            _, name, start, constraint, mapping = choose.choice(earlier)
        else:
            name, (constraint, mapping) = f"p{len(self.declared)}", choose.choice(WORDINGS[domain])
            start = torch.distributions.transform_to(constraint)(0.5 * torch.randn(shape))
            self.declared.append(((domain, shape), name, start, constraint, mapping))
        fixed, early = choose.random() < 0.1, choose.random() < 0.5

        def argument(values):
            table = start if fixed else pyro.param(name, start.clone(), constraint=constraint)
            index = tuple(values[parent] for parent, _ in parents)
            return Vindex(mapping(table))[index] if early else mapping(Vindex(table)[index])

        return argument

    def __call__(self, data, masks):
        rows = len(next(iter(masks.values())))
        plates = pyro.plate("rows", rows, dim=-2), pyro.plate("columns", COLUMNS, dim=-1)
        values = {"column": torch.arange(COLUMNS)}
        for name, depth, family, tables, masked in self.sites:
            sample = poutine.mask(pyro.sample, mask=masks[name] if masked else True)
            for plate in plates[:depth]:
                sample = plate(sample)
            values[name] = sample(name, family(*(table(values) for table in tables)), obs=data.get(name))
        return values

    def simulate(self, rows):
        masks = {name: torch.rand(rows, COLUMNS if depth == 2 else 1) < 0.7 for name, depth, *_ in self.sites}
        with pyro.get_param_store().scope():
            values = self({}, masks)
        return {name: value for name, value in values.items() if name[0] == "x"}, masks


@pytest.mark.parametrize("seed", range(60))
def test_likelihood_posterior_and_best_assignment_equal_brute_force(seed):
    model = RandomModel(seed)
    data, masks = model.simulate(40)
    fit = pyro_em.fit(model, data, masks, starts=1, max_steps=2)
    assert (fit.history.objective.diff()[1:] >= -1e-9).all()

    few = [{name: value[:2] for name, value in part.items()} for part in (data, masks)]
    expected, marginals, best = brute_force(model, *few, params=fit.params)
    assert fit.score(*few) == pytest.approx(expected, abs=1e-7)
    posterior, predicted = fit.posterior(*few), fit.predict(*few)
    for name, marginal in marginals.items():
        torch.testing.assert_close(posterior[name].probs, marginal, atol=1e-7, rtol=0)
    joint = [
        poutine.trace(poutine.condition(fit.model, values)).get_trace(*few).log_prob_sum()
        for values in (predicted, best)
    ]
    assert float(joint[0]) == pytest.approx(float(joint[1]), abs=1e-7)


@pytest.mark.parametrize("seed", range(60))
def test_the_fast_plan_steps_as_the_general_one(seed):
    model = RandomModel(seed)
    program = record(Call(model, model.simulate(60)))
    with torch.no_grad():
        plans = fast, general = make_plan(program), make_plan(program, general=True)
        found = [plan.expect(plan.encode()) for plan in plans]
        assert float(found[0].objective) == pytest.approx(float(found[1].objective), abs=1e-8)
        steps = [
            plan.maximise(plan.encode(), own.statistics, thorough=True)[0]
            for plan, own in zip(plans, found, strict=True)
        ]
        bounds = [
            float(general.expected(plan.decode(theta), found[1].statistics))
            for plan, theta in zip(plans, steps, strict=True)
        ]
        assert float(fast.expect(steps[0]).objective) >= float(found[0].objective) - 1e-9
    assert bounds[0] == pytest.approx(bounds[1], abs=1e-5)
