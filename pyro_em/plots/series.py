"""A series over its hidden states."""

import math

import numpy as np
import torch
from torch import Tensor

from ..analysis.export.naming import plain_labels
from ..analysis.feedback import Feedback
from ..analysis.tracks import Track, tracks_of
from ..estimate import Estimate
from ..program import isolated
from ..result import Fit
from .common import Axes, axes, literal

_MOST_STEPS = 4000  # with a shade of their own


def states(
    fit: Fit, series: int = 0, *, latent: str | None = None, filtered: bool = False, ax: Axes | None = None
) -> Axes:
    """The observations of one series, over bands as high as each state's probability, smoothed or `filtered`.

    A continuous state is drawn as its mean, with two deviations on either side.
    """
    estimate = fit._whole("plots.states")
    with isolated(0):
        tracks = tracks_of(estimate.program, estimate.plan)
        feedback = Feedback(estimate.program, tracks)
        marginals = (fit.filtered if filtered else fit.posterior)(stacked=True)
        hidden = {track.name: track for track in tracks if track.name in marginals}
        if (name := next(iter(hidden), None) if latent is None else latent) not in hidden:
            raise ValueError(
                f"`states` draws a latent of a chain, named by `latent=`; there are {list(hidden) or 'none'}"
            )
        track, marginal = hidden[name], marginals[name]
        seen = next(own for own in tracks if own.timeline is track.timeline and own.members[0].name in feedback.numbers)
        data = _one(seen, seen.stack(feedback.by_site(feedback.data)), series)
        steps = int((~data.isnan()).any(1).cumsum(0).argmax()) + 1
        time = _time(estimate, feedback, seen)[:steps]
    ax = axes(ax)
    if marginal.has_enumerate_support:
        values = marginal.enumerate_support(expand=False)
        shares = torch.stack([marginal.log_prob(value).exp() for value in values], track.axis + 1)
        _bands(ax, time, _one(track, shares, series)[:steps], "state" if track is seen else track.name)
    else:
        means, spreads = (_one(track, own, series)[:steps].T for own in (marginal.mean, 2 * marginal.stddev))
        for index, (mean, spread) in enumerate(zip(means, spreads, strict=True)):
            label = ("state" if track is seen else literal(track.name)) + f"[{index}]" * (len(means) > 1)
            ax.plot(time, mean, color=f"C{index}", label=label)
            ax.fill_between(time, mean - spread, mean + spread, color=f"C{index}", alpha=0.25, linewidth=0)
    ax.plot(time, data[:steps], color="black", linewidth=0.9)
    ax.set(xlabel="time", ylabel=literal(seen.name))
    ax.margins(x=0)
    ax.legend(loc="upper right", framealpha=0.9)
    return ax


def _one(track: Track, values: Tensor, series: int) -> Tensor:
    """One series of a stacked array, as (steps, columns)."""
    count = math.prod(values.shape[: track.axis])
    if not 0 <= series < count:
        raise ValueError(f"series={series!r}: give a position among the {count} series")
    return values.reshape(count, track.length, -1)[series]


def _time(estimate: Estimate, feedback: Feedback, track: Track) -> np.ndarray:
    """A pandas index of numbers or dates, or else the positions in the data."""
    for name, (own, axis, offset) in feedback.sources.items():
        if own is track:
            labels = plain_labels(estimate.labels[name][axis]) if name in estimate.labels else np.array([""])
            usable = labels.dtype.kind != "U"
            return labels[offset : offset + track.length] if usable else offset + np.arange(track.length)
    return np.arange(track.length)


def _bands(ax: Axes, time: np.ndarray, shares: Tensor, name: str) -> None:
    width = -(-len(shares) // _MOST_STEPS)
    edges = torch.nn.functional.avg_pool1d(torch.nn.functional.pad(shares, (1, 0)).cumsum(1).T, width, ceil_mode=True)
    for state in range(shares.shape[1]):
        style = {"color": f"C{state}", "alpha": 0.35, "linewidth": 0, "transform": ax.get_xaxis_transform()}
        ax.fill_between(
            time[::width], *edges[state : state + 2], step="mid", label=f"{literal(name)} = {state}", **style
        )
    ax.secondary_yaxis("right", (lambda y: _share(ax, y), lambda p: _height(ax, p))).set_ylabel("probability")


def _share(ax: Axes, height: np.ndarray) -> np.ndarray:
    low, high = ax.get_ylim()
    return (height - low) / (high - low)


def _height(ax: Axes, share: np.ndarray) -> np.ndarray:
    low, high = ax.get_ylim()
    return low + share * (high - low)
