"""One rank of a distributed fit: `python shards.py JOB RANK SIZE FOLDER`. It writes what it found to the folder."""

import os
import signal
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import cases
import numpy as np
import torch
import torch.distributed as td

import pyro_em
from pyro_em import checkpoints
from pyro_em.em.loop import Climbs

MODELS = [
    cases.mixture,
    cases.priors,
    cases.raters,
    cases.regression,
    cases.gammas,
    cases.counts,
    cases.hmm,
    cases.markov,
    cases.factors,
]
STEPS = {"starts": 1, "accelerate": False, "tol": 0, "max_steps": 4, "seed": 0}
TIMEOUT = 300


def shard(arrays, rank, size):
    """Unequal shards. Of three, the first is empty."""
    edges = [round(share * len(arrays[0])) for share in ([0, 0.23, 1] if size == 2 else [0, 0, 0.7, 1])]
    return [array[edges[rank] : edges[rank + 1]] for array in arrays]


def summary(fit):
    return {"params": fit.params, "log_likelihood": fit.log_likelihood, "bic": fit.bic, "status": fit.status}


def refusal(*args, **options):
    try:
        pyro_em.fit(*args, **options, distributed=True)
    except ValueError as error:
        return str(error)


def em(rank, size, folder):
    def fit(model, **options):
        return pyro_em.fit(model, *shard(cases.data(model), rank, size), distributed=True, **options)

    found = {}
    for model in cases.mixture, cases.priors, cases.hmm, cases.markov:
        found["default", model.__name__] = summary(fit(model, seed=rank))  # the first rank's seed decides
    cases.shrink(setattr, sample=True)
    for model in MODELS:
        found["steps", model.__name__] = summary(fit(model, **STEPS))

    x, weights = shard([*cases.data(cases.mixture), np.arange(cases.ROWS) % 3], rank, size)
    found["weights"] = summary(fit(cases.mixture, weights=weights, **STEPS))
    found["batches"] = summary(
        pyro_em.fit(cases.mixture, batches=np.array_split(x, 3)[: len(x)], distributed=True, **STEPS)
    )
    found["online"] = summary(fit(cases.counts, batch_size=200, starts=1, tol=1e-9, seed=0))
    whole = fit(cases.priors, seed=0, tol=1e-9)
    found["errors"] = whole.standard_errors
    found["rows"] = len(whole.score(pointwise=True)), len(whole.posterior()["z"].probs) if len(x) else 0

    calls, reduce = [], td.all_reduce
    td.all_reduce = lambda buffer: calls.append(buffer.nbytes) or reduce(buffer)
    fit(cases.mixture, **STEPS)
    td.all_reduce, found["calls"] = reduce, calls

    found["far"] = summary(pyro_em.fit(cases.mixture, x + 1e7, distributed=True, **STEPS | {"max_steps": 1}))
    found["options"] = refusal(cases.mixture, x, max_steps=5 + rank)
    found["centred"] = refusal(lambda x: cases.mixture(x - x.mean(0)), x)
    x[-1:] = np.inf if rank == size - 1 else 0
    found["bad row"] = refusal(cases.mixture, x)
    return found


def vae(rank, size, folder):
    arrays = shard(cases.data(cases.priors), rank, size)
    fit = pyro_em.fit(
        cases.priors, *arrays, inference="vae", distributed=True, seed=0, tol=0.5, checkpoint=folder / "vae.pt"
    )
    found = {"classes": summary(fit) | {"objective": float(fit.history["objective"].iloc[-1]), "printed": str(fit)}}

    torch.manual_seed(rank)  # each rank's network starts elsewhere
    (x,), network = cases.data(cases.Network), cases.Network()
    stop = (lambda step: step.step == 150) if rank == size - 1 else (lambda step: None)
    fit = pyro_em.fit(network, *shard([x], rank, size), inference="vae", distributed=True, callback=stop, held_out=0.2)
    found["network"] = {"params": fit.params, "status": fit.status, "elbo": fit.bound(x).elbo}
    found["network"] |= {"encoded": fit.posterior(x[:5])["z"].mean, "module": network.state_dict()}
    fit = pyro_em.fit(cases.hmm, *shard(cases.data(cases.hmm), rank, size), inference="vae", distributed=True, tol=1.0)
    found["chain"] = fit.log_likelihood
    found["by turns"] = refusal(cases.priors, *arrays, inference="variational_em")
    return found


def killed(rank, size, folder):
    """The last rank dies in the fifth round, unless there is a checkpoint already."""
    path, rounds, advance = folder / "checkpoint.pt", [], Climbs.advance
    resuming, checkpoints.TIME_SHARE = path.exists(), float("inf")

    def advance_or_die(*args):
        rounds.append(time.perf_counter())
        if len(rounds) == 5 and rank == size - 1 and not resuming:
            os.kill(os.getpid(), signal.SIGKILL)
        advance(*args)

    Climbs.advance = advance_or_die
    td.barrier()
    try:
        arrays = shard(cases.data(cases.mixture), rank, size)
        fit = pyro_em.fit(cases.mixture, *arrays, distributed=True, checkpoint=path, seed=0)
    except ConnectionError as error:
        return {"error": str(error), "seconds": time.perf_counter() - rounds[-1]}
    return summary(fit) | {"rounds": len(rounds), "history": fit.history["objective"].tolist()}


if __name__ == "__main__":
    job, rank, size, folder = globals()[sys.argv[1]], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])
    warnings.simplefilter("ignore", pyro_em.FitWarning)
    store = td.FileStore(str(folder / f"store of {size}"), size)
    td.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=TIMEOUT))
    torch.save(job(rank, size, folder), folder / f"{rank}.pt")
    td.destroy_process_group()
