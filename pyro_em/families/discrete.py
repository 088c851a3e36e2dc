"""Families of categories and counts."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch import distributions as td

from . import maps
from .base import LOG_WEIGHTS, LOGIT, RATE, Argument, Domain, Family, Layout, Tables, concentrations
from .forms import IMPOSSIBLE, TINY, Linear, Totals, safe_log


def _probs_or_logits(distribution: Any, to_logits: maps.Map) -> Argument:
    """Whichever was given. torch caches the other beside it, clamped, once anything asks for it."""
    name = next(name for name in vars(distribution) if name in ("probs", "logits"))
    return Argument(getattr(distribution, name), (to_logits,) if name == "probs" else ())


class Categorical(Family):
    types: ClassVar[tuple[str, ...]] = ("Categorical",)
    domains: ClassVar[dict[str, Domain]] = {"logits": LOG_WEIGHTS}

    def read(self, distribution: Any) -> dict[str, Argument]:
        return {"logits": _probs_or_logits(getattr(distribution, "_categorical", distribution), maps.LOG)}

    def codes(self, value: Tensor) -> Tensor | None:
        return value.long()

    def form(self, tables: Tables) -> Linear:
        return Linear(tables["logits"].clamp(min=IMPOSSIBLE).log_softmax(-1))

    def estimate(self, statistics: Totals, tables: Tables, layout: Layout) -> Tables:
        tie = layout.ties["logits"]
        counts = tie.pool(statistics.total)
        counts = counts if tie.prior is None else counts + tie.prior[0]
        total = counts.sum(-1, keepdim=True)
        return {"logits": tie.settle(safe_log(counts / total), total, tables["logits"])}

    def pseudo_data(self, argument: str, chain: maps.Chain, prior: Any) -> tuple[Tensor, Tensor] | None:
        if isinstance(prior, td.Dirichlet) and chain == (maps.LOG,):
            return concentrations(prior) - 1, torch.zeros(())
        return None


class OneHotCategorical(Categorical):
    types = ("OneHotCategorical",)

    def codes(self, value: Tensor) -> Tensor | None:
        return value.argmax(-1)


class Multinomial(Categorical):
    types = ("Multinomial",)

    def codes(self, value: Tensor) -> Tensor | None:
        return None

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return value

    def base(self, value: Tensor, *given: Tensor) -> Tensor | None:
        return (value.sum(-1) + 1).lgamma() - (value + 1).lgamma().sum(-1)


class Bernoulli(Family):
    """T(x) counts failures and successes."""

    types: ClassVar[tuple[str, ...]] = ("Bernoulli",)
    domains: ClassVar[dict[str, Domain]] = {"logit": LOGIT}

    def read(self, distribution: Any) -> dict[str, Argument]:
        return {"logit": _probs_or_logits(distribution, maps.LOGIT)}

    def codes(self, value: Tensor) -> Tensor | None:
        codes = value.long()
        return codes if not value.is_floating_point() or torch.equal(codes.to(value.dtype), value) else None

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return torch.stack([1 - value, value], -1)  # of grey levels

    def form(self, tables: Tables) -> Linear:
        logit = tables["logit"].clamp(IMPOSSIBLE, -IMPOSSIBLE)
        return Linear(F.logsigmoid(torch.stack([-logit, logit], -1)))

    def estimate(self, statistics: Totals, tables: Tables, layout: Layout) -> Tables:
        tie = layout.ties["logit"]
        successes, failures = tie.sums(statistics.total[..., 1], statistics.total[..., 0])
        return {"logit": tie.settle(safe_log(successes) - safe_log(failures), successes + failures, tables["logit"])}

    def pseudo_data(self, argument: str, chain: maps.Chain, prior: Any) -> tuple[Tensor, Tensor] | None:
        if isinstance(prior, td.Beta) and chain == (maps.LOGIT,):
            successes, failures = (concentrations(prior) - 1).unbind(-1)
            return successes, failures
        return None


class Binomial(Bernoulli):
    types = ("Binomial",)

    def given(self, distribution: Any) -> tuple[Tensor, ...]:
        return (distribution.total_count,)

    def codes(self, value: Tensor) -> Tensor | None:
        return None

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return torch.stack(torch.broadcast_tensors((given[0] - value).clamp(min=0), value), -1)

    def base(self, value: Tensor, *given: Tensor) -> Tensor | None:
        return (given[0] + 1).lgamma() - (value + 1).lgamma() - (given[0] - value + 1).lgamma()


class Geometric(Bernoulli):
    types = ("Geometric",)

    def codes(self, value: Tensor) -> Tensor | None:
        return None

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return torch.stack([value, torch.ones_like(value)], -1)


class Poisson(Family):
    """T(x) is the exposure and the number of events."""

    types: ClassVar[tuple[str, ...]] = ("Poisson",)
    domains: ClassVar[dict[str, Domain]] = {"rate": RATE}

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return torch.stack([torch.ones_like(value), value], -1)

    def base(self, value: Tensor, *given: Tensor) -> Tensor | None:
        return -(value + 1).lgamma()

    def form(self, tables: Tables) -> Linear:
        return Linear(torch.stack([-tables["rate"], safe_log(tables["rate"])], -1))

    def estimate(self, statistics: Totals, tables: Tables, layout: Layout) -> Tables:
        tie = layout.ties["rate"]
        events, exposure = tie.sums(statistics.total[..., 1], statistics.total[..., 0])
        return {"rate": tie.settle(events / exposure.clamp(min=TINY), exposure + events, tables["rate"])}

    def pseudo_data(self, argument: str, chain: maps.Chain, prior: Any) -> tuple[Tensor, Tensor] | None:
        return (concentrations(prior) - 1, prior.rate) if isinstance(prior, td.Gamma) and not chain else None
