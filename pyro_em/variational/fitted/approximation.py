"""A learned posterior: a guide with its own copy of the fitted values."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...kernels.checksum import checksum
from ...method import Options
from ...program import Bound, Call, Program, isolated, record
from ...program.graph import leaves
from ...program.modules import Buffers, module_mode
from ...program.scope import unhandled
from ..chains.continuous import ChainPair
from ..chains.encoder import StepEncoder
from ..elbo.layout import Layout
from ..elbo.pair import Pair
from ..elbo.splitting import find_batcher, splits
from ..guides.amortized import AmortizedGuide
from ..guides.proposals import propose
from ..guides.statements import MODE, drawing_gaps, point_masses
from ..loop.trainer import Trainer
from . import importance
from .answers import Answers
from .chain_answers import ChainAnswers


class Approximation:
    """Answers for the training data, or for any other program of the same model.

    A guide that has numbers of its own for each training row cannot answer for other rows. Each of those is then given
    its own optimisation, as in variational EM.
    """

    def __init__(
        self,
        program: Program,
        guide: Callable[..., Any] | ChainPair,
        params: Mapping[str, Tensor],
        values: Mapping[str, Tensor],
        buffers: Buffers,
        trained_on: str | None = None,
    ) -> None:
        self.program, self.params, self.values, self.buffers = program, params, values, buffers
        self.function: Any = guide
        self._trained_on = trained_on or digest_of(program.call)
        self._last: tuple[Program, Answers, Callable[..., Any]] | None = None

    @cached_property
    def guide(self) -> "FittedGuide":
        """A Pyro guide with the fitted values bound in."""
        return FittedGuide(self)

    @property
    def model(self) -> Bound:
        """The model with the fitted values bound in, its modules in evaluation mode and with this fit's buffers."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with self.scope():
                return self.program.call.model(*args, **kwargs)

        return Bound(run, self.params)

    def posterior(self, program: Program) -> dict[str, Any]:
        """The marginal distribution of each latent."""
        with self.on(program) as answers:
            return answers.posterior()

    def predict(self, program: Program) -> dict[str, Tensor]:
        """The jointly likeliest discrete states, and the centre of each continuous latent given those."""
        with self.on(program) as answers:
            return answers.predict()

    def draw(self, program: Program, count: int) -> dict[str, Tensor]:
        """Joint draws of the latents, along a new first dimension."""
        with self.on(program) as answers:
            return answers.draw(count)

    def pointwise(self, program: Program) -> Tensor:
        """The log-likelihood of each row, by importance sampling."""
        with self.on(program) as answers:
            return importance.log_likelihood(answers).pointwise

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Modules in evaluation mode, with this fit's buffers."""
        with module_mode(False, self.program.call.model, self.function), self.buffers.in_place():
            yield

    @contextmanager
    def on(self, program: Program) -> Iterator[Answers]:
        """The pair on some data, in the scope that it must be used in."""
        with self.scope():
            yield self._paired(program)[0]

    def state(self) -> dict[str, Any]:
        """Tensors and plain data from which `restore` makes this again."""
        automatic = self.function.state() if isinstance(self.function, AmortizedGuide) else None
        held = {"values": dict(self.values), "buffers": dict(self.buffers.values)}
        chain = asdict(self.function.encoder) if isinstance(self.function, ChainPair) else None
        return {**held, "automatic": automatic, "chain": chain, "trained_on": self._trained_on}

    @classmethod
    def restore(
        cls, state: Mapping[str, Any], program: Program, params: Mapping[str, Tensor], guide: Any = None
    ) -> "Approximation":
        """`guide` is needed if the fit had the user's own guide, or an automatic one with the user's encoder."""
        automatic = state["automatic"]
        with isolated(0):
            if state["chain"] is not None:
                chain = ChainPair(program, StepEncoder(**state["chain"]))
                return cls(program, chain, params, state["values"], Buffers([], torch.float64), state["trained_on"])
            if guide is None and (automatic is None or automatic["custom"]):
                raise ValueError("this fit was made with a guide or an encoder of your own: pass it again as `guide=`")
            if automatic is not None:
                encoder = getattr(guide, "encoder", None) if automatic["custom"] else None
                guide = AmortizedGuide(program.call.model, encoder=encoder)
                guide.restore(automatic)
            layout = Layout(program)
            pair = Pair(layout, propose(guide, layout))
            if differing := sorted(pair.proposal.parameters.keys() ^ state["values"].keys()):
                raise ValueError(f"this is not the guide that was fitted: only one has the parameter {differing[0]!r}")
            buffers = Buffers(pair.modules({**params, **state["values"]}), torch.float64, state["buffers"])
        return cls(program, guide, params, state["values"], buffers, state["trained_on"])

    def _paired(self, program: Program) -> tuple[Answers, Callable[..., Any]]:
        if self._last is not None and self._last[0] is program:
            return self._last[1:]
        if isinstance(self.function, ChainPair):
            with torch.random.fork_rng(devices=[]):
                chain = self.function if program is self.program else self.function.on(program)
            self._last = program, ChainAnswers(chain, {**self.params, **self.values}), self.guide
        else:
            layout = Layout(program)
            with torch.random.fork_rng(devices=[]):  # so that what is drawn next does not depend on this cache
                if (self._is_amortized or digest_of(program.call) == self._trained_on) and self._keeps_rows_apart:
                    pair, guide, values = Pair(layout, propose(self.function, layout)), self.function, self.values
                else:
                    pair, guide, values = self._solved(layout)
            self._last = program, Answers(pair, {**self.params, **values}), guide
        return self._last[1:]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _solved(self, layout: Layout) -> tuple[Pair, AmortizedGuide, dict[str, Tensor]]:
        guide = AmortizedGuide(layout.program.call.model)
        guide.build(layout, amortize=False)
        pair = Pair(layout, propose(guide, layout))
        batcher = find_batcher(pair, self.params)
        options = Options(batch_size=min(layout.rows, 8192))
        trainer = Trainer(pair, batcher, self.params, self.buffers, options, by_turns=True)
        trainer.fit_guide(2000 * -(-layout.rows // 8192), 1e-4 * layout.rows, 5)
        values = trainer.weights.values(torch.float64)
        return pair, guide, {name: values[name] for name in pair.proposal.parameters}

    @cached_property
    def _training_pair(self) -> Pair:
        layout = Layout(self.program)
        return Pair(layout, propose(self.function, layout))

    @cached_property
    def _is_amortized(self) -> bool:
        if isinstance(self.function, AmortizedGuide):
            return self.function.coding is not None and not self.function.shared.numel()
        pair = self._training_pair
        if not any(pair.layout.rows in value.shape for value in self.values.values()):
            return True
        return pair.layout.plate is None or splits(pair, {**self.params, **self.values}, "arguments")

    @cached_property
    def _keeps_rows_apart(self) -> bool:
        """False for a guide that draws all the rows' latents as one vector, as `AutoMultivariateNormal` does."""
        return isinstance(self.function, AmortizedGuide) or not self._training_pair.pools_rows


class FittedGuide(Bound):
    """The guide of an approximation, for any Pyro tool. It adds a point mass for each global latent that it lacks."""

    def __init__(self, approximation: Approximation) -> None:
        self.approximation, program = approximation, approximation.program
        modes = program.reading.modes
        values = {name + MODE * (name in modes): value for name, value in approximation.params.items()}
        super().__init__(self._run, values | dict(approximation.values))

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        owner = self.approximation
        with owner.scope():
            if isinstance(owner.function, AmortizedGuide | ChainPair):
                return self._run_automatic(Call(owner.program.call.model, args, kwargs))
            with unhandled(), isolated(0):
                drawn = owner._training_pair.proposal.names
            point_masses(owner.program, drawn)
            return owner.function(*args, **kwargs)

    def _run_automatic(self, call: Call) -> dict[str, Tensor]:
        owner, trained = self.approximation, self.approximation.program
        with unhandled(), isolated(0):
            same = owner._last is not None and digest_of(call) == digest_of(owner._last[0].call)
            reading = replace(trained.reading, values=owner.params)
            program = owner._last[0] if same and owner._last else record(call, reading, trained.roles, strict=False)
            answers, guide = owner._paired(program)
        if isinstance(answers, ChainAnswers):
            draw = answers.sample_statements
        else:
            assert isinstance(guide, AmortizedGuide) and answers.pair.proposal.inputs is not None
            draw = Bound(lambda: guide.draw_subsample(program, answers.pair.proposal.inputs), answers.values)
        with drawing_gaps(program, lambda: owner.model(*call.args, **call.kwargs)):
            return point_masses(program) | draw()


def digest_of(call: Call) -> str:
    """A fingerprint of a call's data."""
    digest = hashlib.blake2b(digest_size=16)
    given = [list(item.values()) if isinstance(item, dict) else item for item in (*call.args, *call.kwargs.values())]
    for item in leaves(given):
        if isinstance(item, Tensor):
            digest.update(repr((item.shape, checksum(item.detach().double().numpy(), 1))).encode())
        elif isinstance(item, int | float | str | None):
            digest.update(repr(item).encode())
    return digest.hexdigest()
