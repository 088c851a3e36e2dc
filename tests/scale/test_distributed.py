"""Ranks of gloo, on the loopback interface, against one process."""

import os
import socket
import subprocess
import sys

import cases
import numpy as np
import pytest
import shards
import torch

import pyro_em
from pyro_em import fit

pytestmark = pytest.mark.filterwarnings("ignore:the fit did not converge")


def run(job, size, folder):
    """What each rank found; None if it died."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    files = [folder / f"{rank}.pt" for rank in range(size)]
    for file in files:
        file.unlink(missing_ok=True)
    commands = [[sys.executable, shards.__file__, job, str(rank), str(size), folder] for rank in range(size)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        for process in processes:
            process.wait(600)
    finally:
        for process in processes:
            process.kill()
    return [torch.load(file) if file.exists() else None for file in files]


@pytest.fixture(scope="module", params=[2, 3])
def found(request, tmp_path_factory):
    return run("em", request.param, tmp_path_factory.mktemp("ranks"))


def assert_same(summaries, expected, within=1e-8):
    for summary in summaries:
        assert cases.largest_difference(summary["params"], summaries[0]["params"]) == 0
        assert cases.largest_difference(summary["params"], expected.params) < within
        assert summary["log_likelihood"] == pytest.approx(expected.log_likelihood, abs=100 * within)
        assert summary["bic"] == pytest.approx(expected.bic)


@pytest.mark.parametrize("model", [cases.mixture, cases.priors, cases.hmm, cases.markov])
def test_the_default_fit_is_that_of_one_process(found, model):
    assert_same([own["default", model.__name__] for own in found], fit(model, *cases.data(model), seed=0))


@pytest.mark.parametrize("model", shards.MODELS)
def test_each_step_is_that_of_one_process(found, model):
    assert_same([own["steps", model.__name__] for own in found], fit(model, *cases.data(model), **shards.STEPS))


def test_weights_batches_and_minibatches(found):
    (x,) = cases.data(cases.mixture)
    assert_same([own["weights"] for own in found], fit(cases.mixture, x, weights=np.arange(1500) % 3, **shards.STEPS))
    assert_same([own["batches"] for own in found], fit(cases.mixture, x, **shards.STEPS))
    assert_same(
        [own["online"] for own in found], fit(cases.counts, *cases.data(cases.counts), starts=1, tol=1e-9), 1e-5
    )
    assert "8 steps on minibatches" in found[0]["online"]["status"]


@pytest.mark.filterwarnings("ignore:components")
def test_a_long_step_keeps_its_digits(found):
    expected = fit(cases.mixture, cases.data(cases.mixture)[0] + 1e7, **shards.STEPS | {"max_steps": 1})
    assert_same([own["far"] for own in found], expected, 1e-7)


def test_errors_are_for_all_the_data_and_rows_are_the_ranks_own(found):
    expected = fit(cases.priors, *cases.data(cases.priors), seed=0, tol=1e-9).standard_errors
    for rank, own in enumerate(found):
        assert cases.largest_difference(own["errors"], expected) < 1e-6
        assert own["rows"] == (len(shards.shard([range(1500)], rank, len(found))[0]),) * 2


def test_a_step_is_one_all_reduce_of_the_statistics(found):
    # Two counts; two weights, means and scatters; three totals; and a flag.
    assert found[0]["calls"] == [8 * (2 + 2 * (1 + 2 + 4) + 3 + 1)] * 5


def test_a_fault_on_one_rank_is_raised_on_all(found):
    for own in found:
        assert "different `max_steps`" in own["options"]
        assert "depends on the other rows" in own["centred"]
        assert "site 'x': row 1499 holds" in own["bad row"]


def test_a_vae_on_ranks_learns_from_all_the_rows_and_counts_the_priors_once(tmp_path):
    found, exact = run("vae", 3, tmp_path), fit(cases.priors, *cases.data(cases.priors), seed=0)
    (x,), chain = cases.data(cases.Network), fit(cases.hmm, *cases.data(cases.hmm), seed=0)
    alone = fit(cases.Network(), x, inference="vae", callback=lambda step: step.step == 150, held_out=0.2, seed=0)
    for own in found:
        classes, network = own["classes"], own["network"]
        assert cases.largest_difference(classes["params"], exact.params) < 0.01
        assert classes["objective"] == pytest.approx(exact.history["objective"].iloc[-1], abs=1)
        assert (
            classes["log_likelihood"] == pytest.approx(exact.log_likelihood, abs=5)
            and "1500 rows" in classes["printed"]
        )
        assert network["status"] == "stopped by the callback after 150 steps"
        assert network["elbo"] > alone.bound().elbo - 0.2 * len(x)
        assert torch.equal(network["encoded"], found[0]["network"]["encoded"])
        for key in "params", "module":
            assert cases.largest_difference(network[key], found[0]["network"][key]) == 0
        assert own["chain"] == pytest.approx(chain.log_likelihood, abs=0.5)
        assert 'is for "em" and "vae"' in own["by turns"]
    assert pyro_em.load(tmp_path / "vae.pt", cases.priors).converged


def test_the_others_stop_when_a_rank_is_killed_and_the_checkpoint_resumes(tmp_path):
    *others, dead = run("killed", 3, tmp_path)
    assert dead is None
    for own in others:
        assert "lost contact" in own["error"] and own["seconds"] < shards.TIMEOUT
    assert "checkpointed after" in pyro_em.load(tmp_path / "checkpoint.pt", cases.mixture).status

    resumed, expected = run("killed", 2, tmp_path), fit(cases.mixture, *cases.data(cases.mixture), seed=0)
    assert_same(resumed, expected)
    assert np.allclose(resumed[0]["history"], expected.history["objective"], 0, 1e-7)
