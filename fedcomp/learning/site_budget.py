"""The privacy budget that a site keeps for its examples, across every run, and the noise it needs.

A step of DP-SGD is a Gaussian mechanism on a Poisson sample. Steps add up in Renyi divergence, as
in Mironov, Talwar and Zhang, "Renyi Differential Privacy of the Sampled Gaussian Mechanism" (2019).
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.core.extras import require_extra
from fedcomp.learning.arrays import check_positive, check_whole
from fedcomp.learning.files import VERSION, PathLike, check_manifest, locked, reading, replacing
from fedcomp.learning.privacy import check_clip_norm, check_epsilon_and_delta

FILE = "budget.json"
_FORM = "fedcomp site budget"
_LEAST_NOISE, _MOST_NOISE, _TOLERANCE = 0.1, 1e4, 1e-3
# A run that has to repeat a round adds more noise in the rest, but not so much that it would ruin
# the model.
_MOST_EXTRA_NOISE = 4
_ORDERS = (*(tenths / 10 for tenths in range(15, 60)), *range(6, 64), 64, 128, 256, 512, 1024)


@attrs.frozen
class Spending:
    """So many steps of one run, each on a sample that has every row with chance `sampling_rate`."""

    run: str
    noise_multiplier: float
    sampling_rate: float
    steps: int

    def __attrs_post_init__(self) -> None:
        check_positive("noise_multiplier", self.noise_multiplier)
        check_positive("sampling_rate", self.sampling_rate)
        check_whole("steps", self.steps, 1)


@attrs.frozen
class SiteBudget:
    """The most `epsilon` that all runs together may spend, at `delta`, and what each has."""

    epsilon: float
    delta: float
    spendings: tuple[Spending, ...] = ()

    def __attrs_post_init__(self) -> None:
        check_epsilon_and_delta(self.epsilon, self.delta)

    @property
    def spent(self) -> float:
        return _epsilon(self.spendings, self.delta)


def load_site_budget(folder: PathLike) -> SiteBudget:
    """`folder` is the site's FEDCOMP_SITE_STATE."""
    with reading(path := Path(folder) / FILE) as file:
        check_manifest(path, stored := json.load(file), _FORM)
        try:
            spendings = tuple(Spending(**each) for each in stored.get("spendings"))
            return SiteBudget(stored.get("epsilon"), stored.get("delta"), spendings)
        except fc.InvalidValueError:
            raise ValueError("a number is out of range") from None


def set_site_budget(folder: PathLike, epsilon: float, delta: float) -> None:
    """For a site's operator: sets the limit, and keeps what has been spent."""
    with locked(Path(folder) / FILE):
        _save(folder, SiteBudget(epsilon, delta, _spendings_in(folder)))


def budget_in(folder: PathLike) -> SiteBudget | None:
    return load_site_budget(folder) if Path(folder, FILE).exists() else None


def _spendings_in(folder: PathLike) -> tuple[Spending, ...]:
    return budget.spendings if (budget := budget_in(folder)) else ()


def _save(folder: PathLike, budget: SiteBudget) -> None:
    stored = {"format": _FORM, "version": VERSION, **attrs.asdict(budget)}
    with replacing(Path(folder) / FILE) as file:
        file.write(json.dumps(stored, indent=1, default=float).encode() + b"\n")


@attrs.frozen
class Request:
    """Round `round` of a run of `rounds`, which may spend `epsilon` in all. The server sent it."""

    run: str
    round: int
    rounds: int
    epsilon: float
    delta: float
    clip_norm: float

    def __attrs_post_init__(self) -> None:
        check_whole("round", self.round, 1)
        check_whole("rounds", self.rounds, self.round)
        check_epsilon_and_delta(self.epsilon, self.delta)
        check_clip_norm(self.clip_norm)
        if not isinstance(self.run, str) or len(self.run) > 64:
            raise fc.InvalidValueError("A run's name is a short text.")


def charge(folder: PathLike, request: Request, sampling_rate: float, steps: int) -> float:
    """Records a round of `steps` steps before it is run, and returns its noise multiplier.

    The noise leaves room for the run's other rounds. A run that would not fit is refused at once.
    """
    with locked(Path(folder) / FILE):
        asked = SiteBudget(request.epsilon, request.delta)
        budget = budget_in(folder) or asked
        so_far = tuple(each for each in budget.spendings if each.run == request.run)
        rest = Spending(request.run, 1, sampling_rate, steps * (request.rounds - request.round + 1))
        whole = attrs.evolve(rest, run="", steps=steps * request.rounds)
        planned = _least_noise(asked, whole, _LEAST_NOISE, _MOST_NOISE)
        if planned is None:
            raise fc.InvalidValueError(
                f"No noise keeps this run within an epsilon of {asked.epsilon:g}."
            )
        noise = _least_noise(
            attrs.evolve(asked, spendings=so_far), rest, planned, planned * _MOST_EXTRA_NOISE
        )
        if noise is None:
            raise fc.PrivacyError(
                f"This run has spent an epsilon of {_epsilon(so_far, asked.delta):.3g}, of its "
                f"{asked.epsilon:g}. Too little is left to train up to round {request.rounds}."
            )
        rest = attrs.evolve(rest, noise_multiplier=noise)
        if (total := _epsilon([*budget.spendings, rest], budget.delta)) > budget.epsilon:
            raise fc.PrivacyError(
                f"This site has spent an epsilon of {budget.spent:.3g}, and this run would bring "
                f"it to {total:.3g}, past its budget of {budget.epsilon:g} at a delta of "
                f"{budget.delta:g}. Only its operator can raise that, with `approve --budget` or "
                "set_site_budget."
            )
        spendings = (*budget.spendings, attrs.evolve(rest, steps=steps))
        _save(folder, attrs.evolve(budget, spendings=spendings))
    return noise


def refund(folder: PathLike, run: str, round: int) -> None:
    """Takes back a run's charge for its latest round. Nothing of that round may have been sent."""
    with locked(Path(folder) / FILE):
        spendings = [*_spendings_in(folder)]
        places = [place for place, each in enumerate(spendings) if each.run == run]
        if len(places) == round:
            del spendings[places[-1]]
            _save(folder, attrs.evolve(load_site_budget(folder), spendings=(*spendings,)))


@functools.lru_cache(maxsize=64)
def _least_noise(budget: SiteBudget, more: Spending, low: float, high: float) -> float | None:
    """The multiplier from `low` to `high` with which `more` just fits the budget, if any does."""

    def fits(noise: float) -> bool:
        spendings = [*budget.spendings, attrs.evolve(more, noise_multiplier=noise)]
        return _epsilon(spendings, budget.delta) <= budget.epsilon

    if fits(low):
        return low
    if not fits(high):
        return None
    while high > low * (1 + _TOLERANCE):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


def _epsilon(spendings: Iterable[Spending], delta: float) -> float:
    require_extra("dp", "dp_accounting", "Differential privacy")
    import dp_accounting

    steps: dict[tuple[float, float], int] = {}
    for each in spendings:
        kind = each.noise_multiplier, each.sampling_rate
        steps[kind] = steps.get(kind, 0) + each.steps
    if not steps:
        return 0.0
    total = sum(count * _divergences(*kind) for kind, count in steps.items())
    return float(dp_accounting.rdp.compute_epsilon(_ORDERS, total, delta)[0])


@functools.lru_cache(maxsize=1024)
def _divergences(noise_multiplier: float, sampling_rate: float) -> Any:
    """Of one step, at each order."""
    import dp_accounting

    gaussian = dp_accounting.GaussianDpEvent(noise_multiplier)
    step = dp_accounting.PoissonSampledDpEvent(sampling_rate, gaussian)
    return dp_accounting.rdp.RdpAccountant(_ORDERS).compose(step).rdp
