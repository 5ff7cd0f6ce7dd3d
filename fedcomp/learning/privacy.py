"""Central differential privacy for a whole client: its parameters, and its budget."""

from __future__ import annotations

import os
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.core.extras import require_extra
from fedcomp.learning.arrays import check_positive, check_whole

# Far beyond these, squares underflow or overflow, and the norm would be wrong.
_CLIP_NORMS = (1e-30, 1e30)
# With the grid, keeps a noisy sum far below 2**53 steps, where float64 would round it.
_MULTIPLIERS = (1e-30, 1e6)
# Twelve times their noise's scale must be within 2**32 of the grid's steps.
_MOST_FROM_KEYHOLDERS = 340


@attrs.frozen
class DifferentialPrivacy:
    """Clients clip their update's L2 norm, and noise is added to the sum.

    The noise has standard deviation `noise_multiplier * clip_norm`. By default each key holder adds
    it in full, or the server does if the context does not encrypt. A round that would take the
    budget past `max_epsilon` is refused. The file `ledger` counts the rounds of every run that
    names it.
    """

    clip_norm: float
    noise_multiplier: float
    delta: float = 1e-5
    max_epsilon: float | None = None
    noise_by: str | None = attrs.field(default=None, kw_only=True)
    ledger: str | os.PathLike[str] | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.noise_by not in (None, "server", "keyholders"):
            raise fc.InvalidValueError(
                f'`noise_by` is "server" or "keyholders", not {self.noise_by!r}.'
            )
        if not isinstance(self.ledger, str | os.PathLike | None):
            raise fc.TypeMismatchError(f"`ledger` is the path of a file, not {self.ledger!r}.")
        check_clip_norm(self.clip_norm)
        _check_within("noise_multiplier", self.noise_multiplier, *_MULTIPLIERS)
        _check_delta(self.delta)
        if self.max_epsilon is not None:
            check_positive("max_epsilon", self.max_epsilon)
        if self.noise_by == "keyholders" and self.noise_multiplier > _MOST_FROM_KEYHOLDERS:
            raise fc.InvalidValueError(
                f"Key holders add noise with a multiplier of at most {_MOST_FROM_KEYHOLDERS}, not "
                f"{self.noise_multiplier:g}. Train for fewer rounds, or raise the budget."
            )
        require_extra("dp", "dp_accounting", "Differential privacy")

    @classmethod
    def for_budget(
        cls,
        *,
        epsilon: float,
        rounds: int,
        clip_norm: float,
        delta: float = 1e-5,
        noise_by: str | None = None,
        ledger: str | os.PathLike[str] | None = None,
    ) -> DifferentialPrivacy:
        """The least noise with which `rounds` rounds stay within (`epsilon`, `delta`)."""
        check_whole("rounds", rounds, 1)
        checked = cls(clip_norm, 1.0, delta, epsilon, noise_by=noise_by, ledger=ledger)
        import dp_accounting

        if cls(clip_norm, _MULTIPLIERS[1], delta).epsilon(rounds) > epsilon:
            raise fc.InvalidValueError(
                f"No noise keeps {rounds} rounds within an epsilon of {epsilon:g} and a delta of "
                f"{delta:g}. Raise either."
            )
        multiplier = dp_accounting.calibrate_dp_mechanism(
            dp_accounting.rdp.RdpAccountant, lambda noise: _event(noise, rounds), epsilon, delta
        )
        return attrs.evolve(checked, noise_multiplier=float(multiplier))

    def epsilon(self, rounds: int) -> float:
        """The budget that so many rounds spend. Every client is charged for every round."""
        check_whole("rounds", rounds, 0)
        import dp_accounting

        # Renyi accounting, since the discrete Gaussian keeps the continuous one's Renyi bound
        # (Canonne, Kamath and Steinke, 2020), which is not so of its tighter privacy-loss curve.
        accountant = dp_accounting.rdp.RdpAccountant()
        if rounds:
            accountant.compose(_event(self.noise_multiplier, rounds))
        return float(accountant.get_epsilon(self.delta))


def _check_within(name: str, value: float, least: float, most: float) -> None:
    check_positive(name, value)
    if not least <= value <= most:
        raise fc.InvalidValueError(f"`{name}` is from {least:g} to {most:g}, not {value!r}.")


def _check_delta(delta: float) -> None:
    check_positive("delta", delta)
    if delta >= 1:
        raise fc.InvalidValueError(f"`delta` is less than 1, not {delta!r}.")


def check_clip_norm(clip_norm: float) -> None:
    _check_within("clip_norm", clip_norm, *_CLIP_NORMS)


def check_epsilon_and_delta(epsilon: float, delta: float) -> None:
    check_positive("epsilon", epsilon)
    _check_delta(delta)


def check_budget(privacy: DifferentialPrivacy, rounds: int) -> None:
    if privacy.max_epsilon is not None and privacy.epsilon(rounds) > privacy.max_epsilon:
        raise fc.PrivacyError(
            f"{rounds} noisy rounds would bring epsilon to {privacy.epsilon(rounds):.4g}, past the "
            f"max_epsilon of {privacy.max_epsilon:g}. Train for fewer rounds."
        )


def _event(noise_multiplier: float, rounds: int) -> Any:
    import dp_accounting

    return dp_accounting.SelfComposedDpEvent(
        dp_accounting.GaussianDpEvent(float(noise_multiplier)), int(rounds)
    )
