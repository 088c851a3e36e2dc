"""Models worded as in Pyro's tutorials, on DataFrames as they come."""

from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import positive, real
from scipy import special, stats

import pyro_em
from pyro_em import IntractableError, fit

_rng = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "treated": _rng.random(40) < 0.4,
        "visits": _rng.poisson(3, 40),
        "name": [f"person {number}" for number in range(40)],
        "town": pd.Categorical(_rng.choice(list("abc"), 40)),
    }
)
TREATED, VISITS = PEOPLE.treated.to_numpy(), PEOPLE.visits.to_numpy()


def counts(rate, column=lambda data: data[:, 1]):
    def model(data):
        rates = positive("rates", [1.0, 2.0])
        with pyro.plate("people", len(column(data))):
            pyro.sample("visits", dist.Poisson(rate(data, rates)), obs=column(data))

    return model


@pytest.mark.parametrize("inference", ["em", "vae"])
@pytest.mark.parametrize(
    "rate",
    [
        lambda x, rates: ~x[:, 0] * rates[0] + x[:, 0] * rates[1],
        lambda x, rates: torch.where(x[:, 0], rates[1], rates[0]),
        lambda x, rates: rates[1].where(x[:, 0] & (x[:, 1] >= 0), rates[0]),
    ],
)
def test_a_boolean_column_beside_integers_is_still_a_condition(rate, inference):
    found = fit(counts(rate), PEOPLE[["treated", "visits"]], inference=inference, seed=0)
    assert found.params["rates"].tolist() == pytest.approx([VISITS[~TREATED].mean(), VISITS[TREATED].mean()], rel=0.01)


def zeroed(values, index):
    values = values.clone()
    values[index] = 0
    return values


@pytest.mark.parametrize("inference", ["em", "vae"])
@pytest.mark.parametrize(
    "select",
    [lambda x, flag: x[:, 1][flag], lambda x, flag: x.T[1, flag.clone()], lambda x, flag: zeroed(x, flag)[:, 1]],
)
def test_a_boolean_column_that_selects_rows_is_not_taken_for_codes(select, inference):
    frame = PEOPLE[["treated", "visits"]]
    with pytest.raises(ValueError, match=r"boolean column becomes beside numeric columns.*x\[column == 1\]"):
        fit(counts(lambda x, rates: rates[0], lambda x: select(x, x[:, 0])), frame, inference=inference)
    found = fit(counts(lambda x, rates: rates[0], lambda x: select(x, x[:, 0] == 1)), frame, seed=0)
    clean = select(torch.tensor(frame.to_numpy(float)), torch.tensor(TREATED))
    assert found.params["rates"][0] == pytest.approx(clean.mean())


def test_codes_still_pick_in_as_many_new_rows_as_there_are_entries():
    frame = PEOPLE[["treated", "visits"]]
    found = fit(counts(lambda x, rates: rates[x[:, 0]]), frame, seed=0)
    rates = np.where(TREATED, VISITS[TREATED].mean(), VISITS[~TREATED].mean())
    assert found.score(frame[:2]) == pytest.approx(stats.poisson.logpmf(VISITS, rates)[:2].sum())


def test_a_gap_is_not_a_condition():
    frame = PEOPLE[["treated", "visits"]].convert_dtypes()
    frame.loc[7, "treated"] = pd.NA
    with pytest.raises(ValueError, match="as a condition holds nan in row 7"):
        fit(counts(lambda x, rates: torch.where(x[:, 0], rates[1], rates[0])), frame)


def test_text_that_the_model_does_not_read_is_left_out(tmp_path):
    model = counts(lambda data, rates: rates[data["treated"].long()], lambda data: data["visits"])
    found = fit(model, dict(PEOPLE), seed=0)
    rates = np.where(TREATED, VISITS[TREATED].mean(), VISITS[~TREATED].mean())
    assert found.score(dict(PEOPLE[:9])) == pytest.approx(stats.poisson.logpmf(VISITS, rates)[:9].sum())
    assert found.to_arviz(draws=20).log_likelihood["visits"].shape[-1] == 40
    found.save(tmp_path / "fit")
    assert pyro_em.load(tmp_path / "fit", model).score() == pytest.approx(stats.poisson.logpmf(VISITS, rates).sum())


@pytest.mark.parametrize(
    "column",
    [lambda data: data["name"], lambda data: data.get("name", data["visits"]), lambda data: sum(data.values())],
)
def test_text_that_the_model_reads_is_refused(column):
    with pytest.raises(ValueError, match="column 'name' holds 'person 0'"):
        fit(counts(lambda data, rates: rates[0], column), {"other": PEOPLE.visits} | dict(PEOPLE))


@pytest.mark.parametrize(
    ("rate", "advice"),
    [
        (lambda x, rates: rates[0] * x.treated, r"dict\(frame\)"),
        (lambda x, rates: rates[0] * torch.tensor(x.values), r"no `\.values`"),
        (lambda x, rates: rates[x[:, 0] == 1], r"column\.long\(\)"),
        (lambda x, rates: pyro.poutine.mask(mask=x[:, 0]), "mask=column == 1"),
    ],
)
def test_a_pandas_habit_is_told_the_way_out(rate, advice):
    with pytest.raises((AttributeError, RuntimeError, ValueError), match=advice):
        fit(counts(rate), PEOPLE[["treated", "visits"]])


@pytest.mark.parametrize("kind", [Namespace, SimpleNamespace])
def test_an_n_mixture_has_no_empty_components_and_its_namespace_is_saved(kind, tmp_path):
    def model(seen, args):
        abundance = dist.Poisson(positive("mean", 5.0)).log_prob(torch.arange(args.most))
        with pyro.plate("sites", len(seen)):
            animals = pyro.sample("animals", dist.Categorical(logits=abundance))
            pyro.sample("seen", dist.ExtendedBinomial(animals.float(), args.detection), obs=seen)

    found = fit(model, PEOPLE.visits, kind(most=60, detection=0.5), seed=0)
    assert "empty" not in found.status
    found.save(tmp_path / "fit")
    thinned = stats.poisson.logpmf(VISITS, VISITS.mean()).sum()
    assert pyro_em.load(tmp_path / "fit", model).score() == pytest.approx(thinned, rel=1e-6)


def test_a_refusal_names_the_role_that_lifts_it():
    def contests(first, second, won):
        with pyro.plate("towns", 3):
            skill = pyro.sample("skill", dist.Normal(0.0, 1.0))
        with pyro.plate("games", len(won)):
            pyro.sample("won", dist.Bernoulli(logits=real("edge", 0.0) + skill[first] - skill[second]), obs=won)

    first, second = PEOPLE.town.cat.codes.to_numpy(), VISITS % 3
    with pytest.raises(IntractableError, match=r"roles=\{'skill': 'mode'\}"):
        fit(contests, first, second, TREATED)
    found = fit(contests, first, second, TREATED, roles={"skill": "mode"}, seed=0)
    logits = (found.params["edge"] + found.params["skill"][first.tolist()] - found.params["skill"][second]).numpy()
    assert found.log_likelihood == pytest.approx(stats.bernoulli.logpmf(TREATED, special.expit(logits)).sum())
