"""Averaging for `DifferentialPrivacy`: clipped updates, and noise on their sum."""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.learning.averaging import Averaging, Contributions, Sums
from fedcomp.learning.groups import Role
from fedcomp.learning.mechanism import Mechanism
from fedcomp.learning.privacy import DifferentialPrivacy


@attrs.frozen(eq=False, slots=False)
class NoisyMean(Averaging):
    privacy: DifferentialPrivacy

    def __attrs_post_init__(self) -> None:
        if buffers := self.algorithm.layout.names(Role.AVERAGED):
            raise fc.InvalidValueError(
                f"With `privacy`, {', '.join(buffers)} would be averaged without noise. Name them "
                "in `local` or `frozen`, or use a normalisation that keeps no statistics."
            )

    @property
    def _mechanism(self) -> Mechanism:
        return Mechanism(self.privacy.clip_norm, self.privacy.noise_multiplier)

    @property
    def hides_totals(self) -> bool:
        return self.privacy.noise_by == "keyholders"

    @property
    def noise(self) -> float | None:
        return self._mechanism.scale if self.hides_totals else None

    def under(self, policy: fc.Encryption | None) -> Averaging:
        return self._by_keyholders if policy and self.privacy.noise_by is None else self

    @functools.cached_property
    def _by_keyholders(self) -> NoisyMean:
        return attrs.evolve(self, privacy=attrs.evolve(self.privacy, noise_by="keyholders"))

    @property
    def settings(self) -> dict[str, Any]:
        return {"noise_multiplier": float(self.privacy.noise_multiplier)}

    @property
    def _noised_at_server(self) -> dict[str, int]:
        return {} if self.hides_totals else {k: g.vector.size for k, g in self.groups.items()}

    @property
    def given_type(self) -> dict[str, Any]:
        noise = {key: (np.float64, [size]) for key, size in self._noised_at_server.items()}
        return {"asked": np.int64, "noise": noise}

    def given(self, count_asked: Callable[[], int]) -> dict[str, Any]:
        sizes = self._noised_at_server.items()
        return {"asked": count_asked(), "noise": {k: self._mechanism.noise((n,)) for k, n in sizes}}

    def add_up(self, contributions: Contributions) -> Sums:
        @fc.numpy_computation
        def clip_by_norm(updates: Any, count: Any) -> Any:
            clipped, was_clipped = self._mechanism.clip({key: updates[key] for key in self.groups})
            # The count is 0 only where zeros stand for a failure. Elsewhere, reading it keeps the
            # compiler from dropping its checks.
            parts = {key: np.where(count > 0, part, 0.0) for key, part in clipped.items()}
            if self.hides_totals:
                # Finite weights can differ by infinity. That is clipped to NaN, and the rest to 0.
                parts = {key: np.where(np.isnan(part), 0.0, part) for key, part in parts.items()}
            return parts, was_clipped.astype(np.int64)

        arguments = (contributions.updates, contributions.weight)
        parts, clipped = fc.federated_map(clip_by_norm, arguments)
        others = contributions.others
        if not self.hides_totals:
            totals = others["totals"] | {"clipped": fc.bounded(clipped, fc.Bounds(0, 1))}
            others = {**others, "totals": totals}
        parts = fc.bounded(parts, self._mechanism.bounds)
        sums = fc.federated_sum({"updates": parts, "others": others})
        noise = {key: contributions.given["noise"][key] for key in self._noised_at_server}
        return Sums({"sums": sums["updates"], "noise": noise}, sums["others"])

    def divisor(self, total_weight: Any, given: Any) -> Any:
        # Not by those who answered: a site's data can make it drop out, and the spread of the
        # noise would then show that in the model. This way a dropout is an update of zero.
        return given["asked"]

    def means(self, sums: Any, divisor: Any) -> dict[str, Any]:
        noisy = {key: sums["sums"][key] + sums["noise"][key] for key in self._noised_at_server}
        return {key: (noisy or sums["sums"])[key] / divisor for key in self.groups}

    def report(self, result: Mapping[str, Any]) -> dict[str, Any]:
        if self.hides_totals:
            return {"clipped_fraction": None}
        totals = result["totals"]
        return {"clipped_fraction": int(totals["clipped"]) / int(totals["clients"])}

    def facts(self, readers: str) -> Iterator[str]:
        if self.hides_totals:
            yield (
                f"{readers} the sum of the clipped updates, with every key holder's noise in it. "
                "No metric and no count of examples is summed."
            )
            yield "A client whose training fails uploads zeros, and tells only its own operator."
        else:
            yield (
                "The server sees the exact sum of the clipped updates before it adds the noise, "
                "and how many were clipped."
            )
        privacy = self.privacy
        limit = "No max_epsilon limits the rounds."
        if privacy.max_epsilon is not None:
            limit = f"A round that would take epsilon past {privacy.max_epsilon:g} is refused."
        yield (
            f"The noise protects each client's whole data. At a delta of {privacy.delta:g}, one "
            f"round spends an epsilon of {privacy.epsilon(1):.3g}, ten {privacy.epsilon(10):.3g} "
            f"and a hundred {privacy.epsilon(100):.3g}. {limit}"
        )
