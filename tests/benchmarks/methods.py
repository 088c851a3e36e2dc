"""Each method of `Fit` on each engine and at shapes that nothing was tuned for, and then beside its peer."""

import logging
import math
import re
import tempfile
import time
import warnings
from pathlib import Path

import chains
import continuous
import engines
import pyro
import torch
from pyro.infer import Predictive, TraceEnum_ELBO, config_enumerate
from sklearn.decomposition import FactorAnalysis
from sklearn.mixture import GaussianMixture
from timing import header, line, medians, ms
from workloads import simulate

import pyro_em

PATIENCE = 2.5  # seconds; a call that the smaller sizes predict to take longer is left out
TRIAL = 100_000  # observations, timed only to make that prediction


def mixture(kind, rows, columns, states):
    work = simulate(kind, rows, columns, states)
    return work.model(), torch.from_numpy(work.x)


UNTUNED = {
    "200 diagonal Gaussians, 20,000 × 5": lambda: mixture("diag", 20_000, 5, 200),
    "2 diagonal Gaussians, 10,000 × 500": lambda: mixture("diag", 10_000, 500, 2),
    "2 factors, 10,000 × 500": lambda: (continuous.factor_model, continuous.factor_workload(10_000, 500, 2), 2),
    "HMM, 100 states, 20,000 steps": lambda: chains.workload("Gaussian", 1, 20_000, 100, 3, False)[:2],
    "HMM, 100,000 series of 5": lambda: chains.workload("Gaussian", 100_000, 5, 3, 2, True)[:2],
}


def quickly_fitted(model, *args):
    """The cost of a method does not depend on how far the fit has got."""
    return pyro_em.fit(model, *args, starts=1, max_steps=4, seed=0, progress=False)


def calls(model, args, path):
    return {
        "`sample`": lambda fit: fit.sample(),
        "`reconstruct`": lambda fit: fit.reconstruct(),
        "`impute`": lambda fit: fit.impute(),
        "`bound`": lambda fit: fit.bound(),
        "`guide`": lambda fit: fit.guide(*map(_as_tensor, args)),
        "`forecast`": lambda fit: fit.forecast(5, draws=10),
        "`print`": str,
        "`icl`": lambda fit: fit.icl,
        "`save`": lambda fit: fit.save(path),
        "`load`": lambda fit: pyro_em.load(path, model),
        "`errors`": lambda fit: fit.errors(),
        "`to_arviz`": lambda fit: fit.to_arviz(20),
    }


def _as_tensor(item):
    return item if isinstance(item, int) else torch.as_tensor(item)


def megabytes(field):
    return int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measured(call, fit):
    """Seconds and peak megabytes on a `Fit` that has cached nothing; None where the model has no such answer."""
    Path("/proc/self/clear_refs").write_text("5")
    before, best = megabytes("VmRSS"), math.inf
    try:
        for _ in range(2):
            began = time.perf_counter()
            call(pyro_em.Fit(fit._estimate))
            if (best := min(best, time.perf_counter() - began)) > 0.1:
                break
    except pyro_em.IntractableError:
        return None
    return best, megabytes("VmHWM") - before


def row(workload, path, skipped=()):
    torch.manual_seed(0)
    model, *args = workload()
    fit = quickly_fitted(model, *args)
    return {
        name: "not run" if name in skipped else measured(call, fit) for name, call in calls(model, args, path).items()
    }


def show(*cells, found):
    times = [own[0] if isinstance(own, tuple) else own for own in found.values()]
    times = [ms(own).removesuffix(" ms") if isinstance(own, float) else own or "" for own in times]
    line(*cells, *times, f"{max(own[1] for own in found.values() if isinstance(own, tuple)):,.0f}")


def growth(path):
    names = calls(None, (), path)
    header("Milliseconds", "Observations", *names, "Peak MB")
    for name, workload in engines.WORKLOADS.items():
        slow = set()
        for size in sorted([*engines.SIZES, TRIAL]):
            found = row(lambda workload=workload, size=size: workload(size), path, slow)
            if size == TRIAL:
                slow = {key for key, own in found.items() if own and own[0] * engines.SIZES[-1] / size > PATIENCE}
                slow |= {"`load`"} if "`save`" in slow else set()
            else:
                show(name, f"{size:,}", found=found)
    print()
    header("Milliseconds", *names, "Peak MB")
    for name, workload in UNTUNED.items():  # errors take two E-steps for each of thousands of parameters
        show(name, found=row(workload, path, () if "series" in name else ("`errors`", "`to_arviz`")))


def beside(name, ours, theirs):
    """A line of ratios, each the peer's time over ours."""
    cells = []
    for method in "score", "posterior", "predict", "sample", "bic":
        if method in theirs:
            found = medians({"ours": ours[method], "peer": theirs[method]}, rounds=2, rest=0.1)
            cells.append(f"{ms(found['ours'])}, {found['peer'] / found['ours']:.2g}×")
        else:
            cells.append("")
    line(name, *cells)


def on_new_rows(fit, *args):
    found = {name: lambda name=name: getattr(fit, name)(*args) for name in ("score", "predict")}
    # A distribution works its probabilities out when they are first read.
    found["posterior"] = lambda: [getattr(own, "probs", None) for own in fit.posterior(*args).values()]
    return found | {"sample": fit.sample, "bic": lambda: pyro_em.Fit(fit._estimate).bic}


def peers():
    header("Ours, and the peer's time over it", "`score(x)`", "`posterior(x)`", "`predict(x)`", "`sample`", "`bic`")
    for kind, *shape in [
        ("diag", 1000, 10, 8),
        ("diag", 1_000_000, 10, 8),
        ("full", 100_000, 16, 16),
        ("diag", 20_000, 5, 200),
        ("diag", 10_000, 500, 2),
    ]:
        model, x = mixture(kind, *shape)
        x, rows = x.numpy(), len(x)
        peer = GaussianMixture(shape[2], covariance_type=kind, max_iter=1, init_params="random_from_data").fit(x[:9999])
        theirs = {"score": peer.score, "posterior": peer.predict_proba, "predict": peer.predict, "bic": peer.bic}
        theirs = {name: lambda call=call, x=x: call(x) for name, call in theirs.items()}
        theirs["sample"] = lambda peer=peer, rows=rows: peer.sample(rows)
        name = "scikit-learn, {:,} × {}, {} {kind}".format(*shape, kind=kind)
        beside(name, on_new_rows(quickly_fitted(model, x), x), theirs)
    for rows, columns in (1000, 10), (1_000_000, 10), (10_000, 500):
        x = continuous.factor_workload(rows, columns, 2)
        peer = FactorAnalysis(2, max_iter=3).fit(x[:9999])
        theirs = {"score": lambda peer=peer, x=x: peer.score(x), "posterior": lambda peer=peer, x=x: peer.transform(x)}
        ours = on_new_rows(quickly_fitted(continuous.factor_model, x, 2), x, 2)
        beside(f"scikit-learn, {rows:,} × {columns}, 2 factors", ours, theirs)
    for series, steps, states in (1, 1000, 3), (1, 20_000, 100), (10_000, 5, 3):
        model, y, peer, data = chains.workload("Gaussian", series, steps, states, 2, series > 1)
        theirs = {"score": peer.score, "posterior": peer.predict_proba, "predict": peer.predict}
        theirs = {name: lambda call=call, data=data: call(*data) for name, call in theirs.items()}
        theirs |= {"sample": lambda peer=peer, steps=steps: peer.sample(steps)} if steps == 1000 else {}
        name = f"hmmlearn, {series:,} series of {steps:,}, {states} states"
        beside(name, on_new_rows(quickly_fitted(model, y), y), theirs)


def against_pyro():
    header("Ours, and stock Pyro's time over it", "`bound`, against `TraceEnum_ELBO`", "`sample`, against `Predictive`")
    for rows in 1000, 100_000:
        model, x = mixture("full", rows, 3, 3)
        fit, elbo, enumerated = quickly_fitted(model, x), TraceEnum_ELBO(max_plate_nesting=1), config_enumerate(model)
        predictive = Predictive(pyro.poutine.uncondition(model), num_samples=1)
        pyro.clear_param_store()
        sides = (fit.bound, lambda: elbo.loss(enumerated, lambda x: None, x)), (fit.sample, lambda: predictive(x))  # noqa: B023
        found = [medians({"ours": ours, "peer": theirs}, rounds=3, rest=0.1) for ours, theirs in sides]
        line(f"3 full Gaussians, {rows:,} × 3", *(f"{ms(f['ours'])}, {f['peer'] / f['ours']:.2g}×" for f in found))


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        growth(Path(folder, "fit.pt"))
    print()
    peers()
    print()
    against_pyro()
