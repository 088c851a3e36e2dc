"""Sets up the objective, the batches and the optimisers for one pair, and takes its steps."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from ...method import Options
from ...program.modules import Buffers
from ..elbo.batches import Batcher, shuffled
from ..elbo.pair import Pair
from ..elbo.splitting import CHUNK_ENTRIES, row_entries
from .ascent import Ascent, Schedule
from .judge import Judge
from .objective import Elbo, Imitation, Objective, TableElbo
from .optimisers import Adam, Optimiser, PyroOptimiser
from .pyro_loss import PyroLoss
from .rates import LARGE_DATA, Rates
from .weights import Weights

NETWORK_BATCH, WHOLE_UP_TO, PLAIN_BATCH = 128, 2048, 1024
# Under variational EM: updates of the rows' q before each update of the parameters, and their rate.
E_STEPS, TABLE_RATE = 3, 0.05
# The most rows that a round is judged on.
JUDGED_ROWS, JUDGED_ROWS_WITH_NETWORKS = 32_768, 2048


class Trainer:
    """A pair, its weights and its batches. With `by_turns`, q and the parameters are updated in turn."""

    def __init__(
        self,
        pair: Pair,
        batcher: Batcher,
        start: Mapping[str, Tensor],
        buffers: Buffers,
        options: Options,
        by_turns: bool,
        weights: Weights | None = None,
    ) -> None:
        self.pair, self.batcher, self.options, self.by_turns = pair, batcher, options, by_turns
        held = pair.program.reading.fixed | pair.spread
        self.weights = weights or Weights(pair.parameters, start, held, pair.dtype, list(buffers.values.values()))
        self.of_guide = [name for name in self.weights.leaves if name not in pair.program.parameters]
        self.of_model = [name for name in self.weights.leaves if name in pair.program.parameters]
        self.main = self.of_model if by_turns else [*self.of_model, *self.of_guide]  # what a step's main update moves
        self.prior_weight = torch.ones((), dtype=pair.dtype) if options.kl_warmup else None
        rows = torch.arange(pair.layout.rows)
        self.all_rows = rows if options.weights is None else rows[options.weights > 0]
        self.spoiled: dict[str, int] = {}  # how often each parameter's gradient was not finite
        self.last = math.nan, 0.0  # the bound and the log prior before the latest step
        self.train_on(self.all_rows)

    def train_on(self, pool: Tensor, kept_out: Tensor | None = None) -> None:
        """Draw batches from these rows from now on. By turns, the q of the rows that are `kept_out` is fitted too."""
        self.pool, self.kept_out, self._batches = pool, kept_out, self._batches_of(pool)
        self.rates = Rates(self.pair, self.weights, self.main, self.batcher, self._batches_of(pool))

    @property
    def epoch(self) -> float:
        """The steps in one pass over the rows."""
        return 1.0 if self.batcher.style is None else len(self.pool) / self._batch_size()

    def objective(self, moving: Sequence[str], pair: Pair | None = None, batcher: Batcher | None = None) -> Objective:
        """The objective on the training data, or on those of another pair."""
        frequencies = self.options.weights if pair is None else None
        parts = pair or self.pair, batcher or self.batcher, self.weights, moving, frequencies, self.prior_weight
        return Elbo(*parts) if self.options.loss is None else PyroLoss(*parts, self.options.loss)

    def moving(self, names: Sequence[str]) -> Objective:
        """The objective whose gradient an ascent follows."""
        return self.objective(names)

    def judge(self, rows: Tensor | None = None) -> Judge:
        """A judge on these rows, or on the training rows."""
        most = JUDGED_ROWS_WITH_NETWORKS if self.pair.layout.network_weights else JUDGED_ROWS
        rows = self.pool if rows is None else rows
        rows = rows[torch.randperm(len(rows))[:most]] if len(rows) > most else rows
        whole = self.batcher.style is None or len(rows) == self.pair.layout.rows
        return Judge(self.objective([]), None if whole else rows)

    def ascent(self, schedule: Schedule, after_step: Callable[[], None]) -> Ascent:
        """An ascent in all the weights. A step is one update of the model's parameters."""
        moves = [(self.moving(self.main), self._optimiser(self.main, borrow=True))] if self.main else []
        aside = []
        if self.by_turns:
            parts = self.pair, self.batcher, self.weights, self.of_guide, self.options.weights, self.prior_weight
            table = self._optimiser(self.of_guide)
            moves = [(TableElbo(*parts), table)] * E_STEPS + moves
            aside = [] if self.kept_out is None else [(TableElbo(*parts), table, self._batches_of(self.kept_out))]
        objectives = {move[0] for move in moves} | {move[0] for move in aside}

        def step(rate: float) -> bool:
            for other, optimiser, batches in aside:
                self._move(other, optimiser, next(batches), rate)
            rows = next(self._batches)
            taken = [self._move(objective, optimiser, rows, rate) for objective, optimiser in moves]
            after_step()
            if self.options.callback is not None:
                for objective in objectives:
                    objective.notice_changes()
            return all(taken)

        return Ascent(step, list(dict.fromkeys(optimiser for _, optimiser in moves)), self.weights, schedule)

    def fit_guide(self, max_steps: int, tol: float, idle_rounds: int) -> None:
        """An E-step: climb in the guide's weights alone."""
        kind = TableElbo if self.by_turns else Elbo if self.pair.sampled else Imitation
        self._fit_part(self.of_guide, kind, max_steps, tol, idle_rounds)

    def fit_model(self, tol: float) -> None:
        """An M-step: climb in the model's parameters alone."""
        self._fit_part(self.of_model, Elbo, 5000, tol, 2)

    def fit_offsets(self, tol: float) -> None:
        """Bring a decoder's last biases, and the model's scales, to data that are far from unit size.

        Left to do that with all its weights, the network would saturate, and the latents would collapse.
        """
        parameters = {name: self.pair.parameters[name] for name in self.of_model}
        in_modules = {name for name, item in parameters.items() if isinstance(item.leaf, torch.nn.Parameter)}
        biases = [name for name in in_modules & self.rates.outermost if parameters[name].value.dim() < 2]
        scales = [name for name, item in parameters.items() if item.constraint is constraints.positive]
        if biases and self.rates.data_size > LARGE_DATA:
            self._fit_part(sorted({*biases, *scales}), Elbo, 3000, tol, 2)

    def _fit_part(self, names: list[str], kind: type[Elbo], max_steps: int, tol: float, idle_rounds: int) -> None:
        objective = kind(self.pair, self.batcher, self.weights, names, self.options.weights)
        optimiser = self._optimiser(names)
        ascent = Ascent(
            lambda rate: self._move(objective, optimiser, next(self._batches), rate),
            [optimiser],
            self.weights,
            Schedule(max_steps, self.judge(), tol, idle_rounds),
        )
        ascent.run()
        ascent.finish()

    def _move(self, objective: Objective, optimiser: Optimiser, rows: tuple, rate: float) -> bool:
        """One update, unless the objective is not finite: that never reaches the weights."""
        try:
            bound, log_prior, *gradients = objective.gradients(*rows)
        except torch.linalg.LinAlgError:
            self.last = math.nan, 0.0
            return False
        self.last = bound.item(), log_prior.item()
        if not math.isfinite(sum(self.last)):
            return False
        if name := optimiser.step(gradients, rate, *rows):
            self.spoiled[name] = self.spoiled.get(name, 0) + 1
        return True

    def _optimiser(self, names: Sequence[str], borrow: bool = False) -> Optimiser:
        leaves = {name: self.weights.leaves[name] for name in names}
        if borrow and self.options.optim is not None:
            return PyroOptimiser(leaves, self.options.optim)
        if self.by_turns and names == self.of_guide:  # a table is in units of the prior already
            return Adam(
                leaves, lambda: {name: TABLE_RATE * leaf.detach().abs().clamp(min=1) for name, leaf in leaves.items()}
            )
        return Adam(leaves, lambda: self.rates(names))

    def _batches_of(self, pool: Tensor) -> Iterator[tuple[Tensor, ...]]:
        size = min(self._batch_size(), len(pool))
        whole = self.batcher.style is None or size == self.pair.layout.rows
        return itertools.repeat(()) if whole else ((rows,) for rows in shuffled(pool, size))

    def _batch_size(self) -> int:
        layout = self.pair.layout
        own = self.pair.program.subsample_sizes.get(layout.plate.name if layout.plate else "")
        if self.options.batch_size or own:
            return self.options.batch_size or (own or (0, 0))[1]
        if layout.network_weights:
            return NETWORK_BATCH
        fitting = max(32, CHUNK_ENTRIES // 8 // row_entries(self.pair))
        return min(fitting, layout.rows if layout.rows <= WHOLE_UP_TO else PLAIN_BATCH)
