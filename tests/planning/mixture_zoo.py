"""Many wordings of small mixtures, each with its data and the slowest part of the plan that it deserves."""

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from oracle import mixture, positive, real, two_clusters, weights
from pyro.nn import PyroModule, PyroParam
from pyro.ops.indexing import Vindex
from torch.distributions import constraints

CLOSED, STATISTICS, ROWS, RERUN = "closed form", "on the statistics", "on the weighted rows", "the model itself is run"


def locs():
    return real("locs", [-1.0, 1.5])


def sds():
    return positive("sds", [1.0, 1.4])


def centres():
    return real("centres", [[-1.0, -0.5], [1.0, 1.5]])


def matrices(constraint, name="matrix"):
    start = torch.tensor([[[1.5, 0.0], [0.3, 1.0]], [[1.0, 0.0], [-0.2, 1.2]]])
    return pyro.param(name, start if constraint is constraints.lower_cholesky else start @ start.mT, constraint)


def simplexes():
    return pyro.param("table", torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.3, 0.6]]), constraints.simplex)


def chances():
    return pyro.param("chances", torch.tensor([0.3, 0.7]), constraints.unit_interval)


def written_in_place(z):
    loc = torch.zeros(2)
    loc[0], loc[1] = real("a", -1.0), real("b", 1.0)
    chosen = loc[z]
    chosen += 0.5
    return dist.Normal(chosen, 1.0)


def filled_by_columns(z):
    probs = torch.full((len(z), 3), 0.25)
    probs[:, 0], probs[..., 1:2] = chances()[z], sds()[z, None]
    probs[:, 1] += 0.5
    return dist.Categorical(probs)


def filled_over_data(z):
    logits = torch.eye(3)[torch.arange(len(z)) % 3]
    logits[:, 0], logits[:, 2] = locs()[z], sds()[z][None]  # torch drops a first dimension of size 1
    return dist.Categorical(logits=logits)


def written_through_a_view(z):
    loc = locs() * 1.0
    loc[:1].mul_(3.0)
    return dist.Normal(loc[z], 1.0)


def branching(z):
    return dist.Normal(locs()[z] if sds()[0] > 0.9 else 2 * locs()[z], sds()[z])


def shared_parameter(z):
    rate = positive("rate", [1.0, 2.0])
    return dist.Normal(rate[z], rate[z])


def scalars(rows):
    return two_clusters(rows)


def vectors(rows):
    return two_clusters(rows, 2)


def counts(rows):
    return (two_clusters(rows) + 2).clamp(0, 5).round()


def codes(rows):
    return counts(rows).long() % 3


def bits(rows):
    return (two_clusters(rows) > 0).double()


def amounts(rows):
    return (two_clusters(rows) / 2).exp()


def shares(rows):
    return two_clusters(rows, 3, gap=1).mul(torch.tensor([1.0, 0.5, -1])).softmax(-1)


COMPONENTS = {
    "indexed": (lambda z: dist.Normal(locs()[z], sds()[z]), scalars, CLOSED),
    "exp after": (lambda z: dist.Normal(locs()[z], real("s", [0.0, 0.2])[z].exp()), scalars, CLOSED),
    "softplus and offset": (
        lambda z: dist.Normal(locs()[z], (F.softplus(real("s", [0.0, 0.2])) + 1.2)[z]),
        scalars,
        CLOSED,
    ),
    "log variance": (lambda z: dist.Normal(locs()[z], torch.exp(0.5 * real("s", [0.0, 0.2]))[z]), scalars, CLOSED),
    "precision": (lambda z: dist.Normal(locs()[z], 1 / sds()[z].sqrt()), scalars, CLOSED),
    "clamped": (lambda z: dist.Normal(locs()[z], sds()[z].clamp(min=0.95)), scalars, CLOSED),
    "tied scale": (lambda z: dist.Normal(locs()[z], positive("sd", 1.0)), scalars, CLOSED),
    "constant scale": (lambda z: dist.Normal(locs()[z], 2.0), scalars, CLOSED),
    "shared mean": (lambda z: dist.Normal(real("loc", 0.3), sds()[z]), scalars, CLOSED),
    "partly fixed": (
        lambda z: dist.Normal(torch.stack([torch.tensor(-2.0), real("b", 1.0)])[z], sds()[z]),
        scalars,
        CLOSED,
    ),
    "where": (lambda z: dist.Normal(torch.where(z == 1, real("b", 1.0), real("a", -1.0)), 1.0), scalars, CLOSED),
    "blend": (lambda z: dist.Normal(z * real("b", 1.0) + (1 - z) * real("a", -1.0), sds()[z]), scalars, CLOSED),
    "gather": (lambda z: dist.Normal(locs().gather(0, z), torch.index_select(sds(), 0, z)), scalars, CLOSED),
    "one-hot product": (lambda z: dist.Normal(F.one_hot(z, 2).double() @ locs(), sds()[z]), scalars, CLOSED),
    "one-hot sum": (lambda z: dist.Normal((F.one_hot(z, 2) * locs()).sum(1), sds()[z]), scalars, CLOSED),
    "one parameter": (lambda z: dist.Normal(centres()[z, 0], centres()[z, 1].exp()), scalars, CLOSED),
    "in place": (written_in_place, scalars, CLOSED),
    "offset": (lambda z: dist.Normal(real("a", -1.0) + real("d", 2.0) * z, sds()[z]), scalars, CLOSED),
    "mirrored": (lambda z: dist.Normal(real("a", 1.0) * (2 * z - 1), sds()[z]), scalars, CLOSED),
    "diagonal": (
        lambda z: dist.Normal(centres()[z], matrices(constraints.lower_cholesky)[z].diagonal(0, -2, -1)).to_event(1),
        vectors,
        STATISTICS,
    ),
    "spherical": (lambda z: dist.Normal(centres()[z], sds()[z].unsqueeze(-1)).to_event(1), vectors, CLOSED),
    "einsum": (
        lambda z: dist.Normal(torch.einsum("nk,kd->nd", F.one_hot(z, 2).double(), centres()), sds()).to_event(1),
        vectors,
        CLOSED,
    ),
    "Vindex": (lambda z: dist.Normal(Vindex(centres())[z, :], sds()).to_event(1), vectors, CLOSED),
    "covariance": (
        lambda z: dist.MultivariateNormal(centres()[z], matrices(constraints.positive_definite)[z]),
        vectors,
        CLOSED,
    ),
    "precision matrix": (
        lambda z: dist.MultivariateNormal(centres()[z], precision_matrix=matrices(constraints.positive_definite)[z]),
        vectors,
        CLOSED,
    ),
    "cholesky": (
        lambda z: dist.MultivariateNormal(centres()[z], scale_tril=matrices(constraints.lower_cholesky)[z]),
        vectors,
        CLOSED,
    ),
    "tied matrix": (
        lambda z: dist.MultivariateNormal(centres()[z], matrices(constraints.positive_definite)[0]),
        vectors,
        CLOSED,
    ),
    "constant matrix": (
        lambda z: dist.MultivariateNormal(centres()[z], torch.tensor([[2.0, 0.5], [0.5, 1]])),
        vectors,
        CLOSED,
    ),
    "identity times": (
        lambda z: dist.MultivariateNormal(centres()[z], sds()[z, None, None] * torch.eye(2)),
        vectors,
        CLOSED,
    ),
    "diag_embed": (
        lambda z: dist.MultivariateNormal(centres()[z], torch.diag_embed(real("s", [[0.0, 0.1], [0.2, 0.3]]).exp())[z]),
        vectors,
        CLOSED,
    ),
    "mean across matrices": (
        lambda z: dist.MultivariateNormal(locs(), matrices(constraints.positive_definite)[z]),
        vectors,
        STATISTICS,
    ),
    "low rank": (
        lambda z: dist.LowRankMultivariateNormal(centres()[z], real("f", [[0.5], [0.3]]), sds()),
        vectors,
        STATISTICS,
    ),
    "probabilities": (lambda z: dist.Categorical(simplexes()[z]), codes, CLOSED),
    "log-probabilities": (lambda z: dist.Categorical(logits=simplexes().log()[z]), codes, CLOSED),
    "softmax": (lambda z: dist.Categorical(real("t", [[1.0, 0, 0], [0, 0, 1]]).softmax(-1)[z]), codes, CLOSED),
    "log_softmax": (
        lambda z: dist.Categorical(logits=real("t", [[1.0, 0, 0], [0, 0, 1]])[z].log_softmax(1)),
        codes,
        CLOSED,
    ),
    "softmax across classes": (
        lambda z: dist.Categorical(real("t", [[1.0, 0, 0], [0, 0, 1]]).softmax(0)[z]),
        codes,
        STATISTICS,
    ),
    "repeated entry": (lambda z: dist.Categorical(simplexes()[:, [0, 0, 1]][z]), codes, STATISTICS),
    "reference category": (lambda z: dist.Categorical(logits=F.pad(centres(), (1, 0))[z]), codes, STATISTICS),
    "filled by columns": (filled_by_columns, codes, STATISTICS),
    "filled over data": (filled_over_data, codes, ROWS),
    "ordered": (lambda z: dist.OrderedLogistic(locs()[z], positive("gaps", [0.3, 1.0]).cumsum(0)), codes, STATISTICS),
    "one-hot data": (
        lambda z: dist.OneHotCategorical(simplexes()[z]),
        lambda rows: F.one_hot(codes(rows), 3).double(),
        CLOSED,
    ),
    "multinomial": (
        lambda z: dist.Multinomial(6, simplexes()[z]),
        lambda rows: dist.Multinomial(6, shares(rows)).sample(),
        CLOSED,
    ),
    "bernoulli": (lambda z: dist.Bernoulli(chances()[z]), bits, CLOSED),
    "bernoulli logits": (lambda z: dist.Bernoulli(logits=locs()[z]), bits, CLOSED),
    "bernoulli sigmoid": (lambda z: dist.Bernoulli(locs().sigmoid()[z]), bits, CLOSED),
    "complement": (lambda z: dist.Bernoulli(torch.stack([chances()[0], 1 - chances()[0]])[z]), bits, STATISTICS),
    "binomial": (lambda z: dist.Binomial(5, chances()[z]), counts, CLOSED),
    "geometric": (lambda z: dist.Geometric(chances()[z]), counts, CLOSED),
    "poisson": (lambda z: dist.Poisson(locs().exp()[z]), counts, CLOSED),
    "exponential": (lambda z: dist.Exponential(sds()[z]), amounts, CLOSED),
    "lognormal": (lambda z: dist.LogNormal(locs()[z], sds()[z]), amounts, CLOSED),
    "gamma": (lambda z: dist.Gamma(positive("shape", [2.0, 6.0])[z], sds()[z]), amounts, STATISTICS),
    "beta": (
        lambda z: dist.Beta(positive("a", [1.0, 4.0])[z], sds()[z]),
        lambda rows: scalars(rows).sigmoid(),
        STATISTICS,
    ),
    "dirichlet": (lambda z: dist.Dirichlet(positive("a", [[1.0, 2, 3], [3, 2, 1]])[z]), shares, STATISTICS),
    "von Mises": (lambda z: dist.VonMises(locs()[z], sds()[z]), lambda rows: scalars(rows) / 2, STATISTICS),
    "student": (lambda z: dist.StudentT(4.0, locs()[z], sds()[z]), scalars, ROWS),
    "negative binomial": (lambda z: dist.NegativeBinomial(3.0, chances()[z]), counts, ROWS),
    "transformed": (
        lambda z: dist.TransformedDistribution(dist.Logistic(locs()[z], sds()[z]), dist.transforms.ExpTransform()),
        amounts,
        ROWS,
    ),
    "table only at first": (
        lambda z: dist.Normal(locs()[z] + real("bend", 0.0) * locs()[z] ** 2 * z, sds()[z]),
        scalars,
        STATISTICS,
    ),
    "relu": (lambda z: dist.Normal(F.relu(real("up", [0.5, 1.5]))[z] - 1, sds()[z]), scalars, STATISTICS),
    "two roles": (shared_parameter, amounts, STATISTICS),
    "branch": (branching, scalars, RERUN),
    "write through a view": (written_through_a_view, scalars, RERUN),
}


def one_hot_latent(x):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.OneHotCategorical(logits=real("logits", [0.0, 0.3])))
        pyro.sample("x", dist.Normal(z @ locs(), z @ sds()), obs=x)


def bernoulli_latent(x):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Bernoulli(chances()[0]), infer={"enumerate": "parallel"})
        pyro.sample("x", dist.Normal(locs()[z.long()], sds()[z.long()]), obs=x)


def hidden_latent(x):
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights()), dist.Normal(locs(), sds())), obs=x)


def hidden_vectors(x):
    components = dist.Normal(centres(), positive("scales", [[1.0, 1], [2, 2]])).to_event(1)
    pyro.sample(
        "x", dist.MixtureSameFamily(dist.Categorical(weights()), components).expand([len(x)]).to_event(1), obs=x
    )


def hidden_matrices(x):
    components = dist.MultivariateNormal(centres(), matrices(constraints.positive_definite))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights()), components), obs=x)


def hidden_students(x):
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights()), dist.StudentT(4.0, locs(), sds())), obs=x)


def switched_by_masks(x):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Bernoulli(chances()[0])).bool()
        pyro.sample("low", dist.Normal(locs()[0], sds()[0]).mask(~z), obs=x)
        with pyro.poutine.mask(mask=z):
            pyro.sample("high", dist.Normal(locs()[1], sds()[1]), obs=x)


def subsampled(x):
    with pyro.plate("rows", len(x), subsample_size=2) as rows:
        z = pyro.sample("z", dist.Categorical(weights()))
        pyro.sample("x", dist.Normal(locs()[z], sds()[z]), obs=x[rows])


def sequential(x):
    for row in pyro.plate("rows", len(x)):
        z = pyro.sample(f"z_{row}", dist.Categorical(weights()))
        pyro.sample(f"x_{row}", dist.Normal(locs()[z], sds()[z]), obs=x[row])


def python_list(x):
    components = [dist.Normal(locs()[0], sds()[0]), dist.Normal(locs()[1], sds()[1])]
    for row in pyro.plate("rows", len(x)):
        pyro.sample(f"x_{row}", components[pyro.sample(f"z_{row}", dist.Categorical(weights()))], obs=x[row])


def rows_last(x):
    with pyro.plate("rows", len(x), dim=-1):
        z = pyro.sample("z", dist.Categorical(weights()))
        with pyro.plate("columns", 2, dim=-2):
            pyro.sample("x", dist.Normal(centres()[z].T, sds()[z]), obs=x.T)


def binary_features(x):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Bernoulli(chances()).to_event(1))
        pyro.sample("x", dist.Normal(z @ centres(), sds()).to_event(1), obs=x)


def factor(x):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights()))
        pyro.factor("x", -0.5 * (x - locs()[z]) ** 2)


def regression(x):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights()))
        pyro.sample("y", dist.Normal(locs()[z] + real("slope", 0.1) * x[:, 0], sds()[z]), obs=x[:, 1])


def regression_by_gather(x):
    lines = torch.stack([torch.ones(len(x)), x[:, 0]], 1) @ centres()
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights()))
        pyro.sample("y", dist.Normal(lines.gather(1, z[:, None])[:, 0] + x[:, 0] ** 2 / 10, sds()[z]), obs=x[:, 1])


def known_errors(x):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights()))
        pyro.sample("y", dist.Normal(locs()[z], 0.5 + x[:, 0].sigmoid()), obs=x[:, 1])


def indexed_by_column(x):
    group = (torch.arange(len(x)) % 2).long()
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights()))
        pyro.sample("y", dist.Normal(centres()[z, group], sds()[group]), obs=x)


class Experts(PyroModule):
    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Linear(1, 2)
        self.lines = PyroModule[torch.nn.Linear](1, 2)
        self.sd = PyroParam(torch.ones(2), constraint=constraints.positive)

    def forward(self, x):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(logits=self.gate(x[:, :1].sin())))
            pyro.sample("y", dist.Normal(self.lines(x[:, :1].cos())[torch.arange(len(x)), z], self.sd[z]), obs=x[:, 1])


MODELS = {name: (mixture(component), *rest) for name, (component, *rest) in COMPONENTS.items()} | {
    "one-hot latent": (one_hot_latent, scalars, CLOSED),
    "bernoulli latent": (bernoulli_latent, scalars, CLOSED),
    "switched by masks": (switched_by_masks, scalars, CLOSED),
    "sequential plate": (sequential, scalars, CLOSED),
    "python list": (python_list, scalars, RERUN),
    "rows last": (rows_last, vectors, CLOSED),
    "binary features": (binary_features, vectors, CLOSED),
    "factor": (factor, scalars, ROWS),
    "regression": (regression, vectors, CLOSED),
    "regression by gather": (regression_by_gather, vectors, CLOSED),
    "known errors": (known_errors, vectors, CLOSED),
    "indexed by a column": (indexed_by_column, scalars, CLOSED),
    "hidden": (hidden_latent, scalars, CLOSED),
    "hidden vectors": (hidden_vectors, vectors, CLOSED),
    "hidden matrices": (hidden_matrices, vectors, CLOSED),
    "hidden students": (hidden_students, scalars, ROWS),
}
