"""The default way to average: whole steps, of a size that the user or each round chooses."""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.learning.algorithm import finite_bounds
from fedcomp.learning.averaging import Averaging, Contributions, Sums, named
from fedcomp.learning.groups import Group

# A client warns if it clips this share of any one tensor. A share of the whole model would miss a
# small layer that is clipped throughout.
_HEAVY_CLIPPING = 0.05
# With the sign, 256 clients' values of 23 bits add up within a 32-bit word, and 48 within 64.
_NARROW_BITS, _WIDE_BITS = 23, 47
# Covers the rounding in a logarithm, and in scaling an update.
_MARGIN = 1 + 2.0**-20
_LEAST_RANGE = 2.0**-60
# For an update times its examples, where no ranges are summed. It fits a 64-bit word.
_FIXED_GRID = fc.Bounds(-(2**24), 2**24, step=2**-28)


class ClippingWarning(UserWarning):
    """Given `bounds` cut off so much of an update that the model is likely to suffer."""


@attrs.frozen(eq=False, slots=False)
class WeightedMean(Averaging):
    """Weights with bounds are summed within those.

    For the others, a first sum finds each tensor's range, and the second adds whole steps of that
    range. Without `finds_ranges` there is no first sum, and their uploads are wider.
    """

    max_examples: int
    hidden: bool
    finds_ranges: bool = True

    def __attrs_post_init__(self) -> None:
        for name, bounds in self.algorithm.layout.bounds.items():
            try:
                self._times_examples(bounds)
            except fc.InvalidValueError:
                raise fc.InvalidValueError(
                    f"{bounds} of {name!r}, times max_examples of {self.max_examples:,}, reaches "
                    "more than 2**52 steps. Use a larger step, a narrower range or a lower "
                    "max_examples."
                ) from None

    def _times_examples(self, bounds: fc.Bounds) -> fc.Bounds:
        low, high = (end.astype(float) * self.max_examples for end in (bounds.low, bounds.high))
        return fc.Bounds(low, high, step=bounds.step)

    @property
    def _bounded(self) -> dict[str, Group]:
        return {key: group for key, group in self.groups.items() if group.bounds}

    @property
    def _unbounded(self) -> dict[str, Group]:
        return {key: group for key, group in self.groups.items() if not group.bounds}

    @property
    def _ranged(self) -> dict[str, Group]:
        return self._unbounded if self.finds_ranges else {}

    @property
    def _bits(self) -> int:
        return _WIDE_BITS if self.algorithm.layout.is_small else _NARROW_BITS

    @functools.cached_property
    def second_try(self) -> Averaging | None:
        """The first try opened only the ranges, and this opens all but those.

        So no sum is opened for two cohorts, whose difference would be the lost client's part.
        """
        return attrs.evolve(self, finds_ranges=False) if self._ranged else None

    def add_up(self, contributions: Contributions) -> Sums:
        def of(groups: Mapping[str, Group]) -> tuple[Any, Any]:
            updates = fc.federated_zip({key: contributions.updates[key] for key in groups})
            return updates, contributions.weight

        parts, others, steps = dict[str, Any](), contributions.others, dict[str, Any]()
        if self._bounded:
            parts, clipped = self._within_bounds(*of(self._bounded))
            others = {**others, "totals": others["totals"] | clipped}
        if self._ranged:
            counts, steps = self._in_steps(*of(self._ranged))
            parts |= {key: counts[key] for key in self._ranged}
        elif self._unbounded:
            parts |= self._on_a_fixed_grid(*of(self._unbounded))
        sums = fc.federated_sum({"updates": parts, "others": others})
        return Sums({"sums": sums["updates"], "steps": steps}, sums["others"])

    def means(self, sums: Any, divisor: Any) -> dict[str, Any]:
        def mean(key: str, group: Group) -> Any:
            if key not in self._ranged:
                return (sums["sums"][key] / divisor).astype(group.work)
            return group.map_tensors(
                sums["sums"][key],
                (sums["steps"][key] / divisor).astype(group.work),
                lambda counts, steps: counts.astype(steps.dtype) * steps,
            )

        return {key: mean(key, group) for key, group in self.groups.items()}

    def _in_steps(self, updates: Any, weight: Any) -> tuple[Any, Any]:
        groups, most = self._ranged, 2**self._bits - 1

        @fc.numpy_computation
        def update_ranges(updates: Any, weight: Any) -> Any:
            ranges = {}
            for key, group in groups.items():
                largest = group.reduce_tensors(updates[key], _largest_in_rows).astype(np.float64)
                # A power of two says less about the client than the value itself would.
                exponent = np.ceil(np.log2(largest * weight.astype(np.float64) * _MARGIN))
                ranges[key] = np.exp2(exponent).astype(np.float32)
            return ranges

        @fc.numpy_computation
        def choose_steps(ranges: Any) -> Any:
            return {key: self._step_for(ranges[key]) for key in groups}

        @fc.numpy_computation
        def in_whole_steps(updates: Any, weight: Any, steps: Any) -> Any:
            counts = {}
            for key, group in groups.items():
                factors = (weight.astype(np.float64) / steps[key]).astype(group.work)
                counts[key] = group.map_tensors(updates[key], factors, self._count_steps)
            return counts

        ranges = fc.federated_map(update_ranges, (updates, weight))
        limit = fc.Bounds(0, float(np.finfo(np.float32).max))
        total = fc.federated_sum(named("update_ranges", ranges, limit))
        if self.hidden:  # The server may not read the sum, so each client works the steps out.
            steps = at_clients = fc.federated_map(choose_steps, fc.federated_broadcast(total))
        else:
            steps = fc.federated_map(choose_steps, total)
            at_clients = fc.federated_broadcast(steps)
        counts = fc.federated_map(in_whole_steps, (updates, weight, at_clients))
        return fc.bounded(counts, fc.Bounds(-most, most)), steps

    def _step_for(self, total_range: Any) -> Any:
        """Each client's range is a power of two, so rounding their sum down still covers it."""
        reach = np.maximum(total_range.astype(np.float64), _LEAST_RANGE)
        return np.exp2(np.floor(np.log2(reach * (1 + 2.0**-30))) - self._bits)

    def _count_steps(self, tensors: Any, factors: Any) -> Any:
        return np.rint(tensors * factors).astype(np.int32 if self._bits < 31 else np.int64)

    def _on_a_fixed_grid(self, updates: Any, weight: Any) -> dict[str, Any]:
        """A small model's coefficients may be of any size, so it gets an exact sum instead."""

        is_small = self.algorithm.layout.is_small

        @fc.numpy_computation
        def weigh(updates: Any, weight: Any) -> Any:
            factor, dtype = weight.astype(np.float64), np.float32 if is_small else np.float64
            return {key: (updates[key] * factor).astype(dtype) for key in self._unbounded}

        parts = fc.federated_map(weigh, (updates, weight))
        limit = finite_bounds(np.dtype(np.float32)) if is_small else _FIXED_GRID
        return {key: named(g.label, parts[key], limit) for key, g in self._unbounded.items()}

    def _within_bounds(self, updates: Any, weight: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        groups = self._bounded

        @fc.numpy_computation
        def weigh(updates: Any, limited: Any, weight: Any) -> Any:
            parts, clipped, is_heavy = {}, np.int64(0), np.False_
            for key, group in groups.items():
                parts[key] = limited[key] * weight.astype(np.float64)
                changed = (updates[key] != limited[key]).astype(np.int64)
                counts = group.reduce_tensors(changed, lambda rows: rows.sum(axis=1))
                clipped = clipped + counts.sum()
                is_heavy = is_heavy | np.any(counts > _HEAVY_CLIPPING * group.sizes)
            return parts, {"clipped": clipped, "clipped_heavily": is_heavy.astype(np.int64)}

        limited, rounding = {}, {}
        for key, group in groups.items():
            bounds = group.bounds
            assert bounds is not None
            limits = fc.Bounds(bounds.low, bounds.high, clip=bounds.clip)
            limited[key] = named(group.label, updates[key], limits)
            # Rounding comes after weighing, so that dividing by the examples shrinks its error.
            rounding[key] = self._times_examples(bounds)
        parts, counts = fc.federated_map(weigh, (updates, limited, weight))
        size = sum(group.vector.size for group in groups.values())
        totals = {
            "clipped": fc.bounded(counts["clipped"], fc.Bounds(0, max(size, 1))),
            "clipped_heavily": fc.bounded(counts["clipped_heavily"], fc.Bounds(0, 1)),
        }
        parts = fc.bounded(parts, rounding)
        return {key: parts[key] for key in groups}, totals

    def report(self, result: Mapping[str, Any]) -> dict[str, Any]:
        totals = result["totals"]
        if not self._bounded:
            return super().report(result)
        clients, size = int(totals["clients"]), sum(g.vector.size for g in self.groups.values())
        if heavy := int(totals["clipped_heavily"]):
            message = (
                f"In round {int(result['round'])}, `bounds` clipped over {_HEAVY_CLIPPING:.0%} of "
                f"some tensor's update at {heavy} of {clients} clients. That can ruin the model. "
                "Widen `bounds`, or leave them out to have each round choose its own."
            )
            warnings.warn(message, ClippingWarning, stacklevel=4)
        return {"clipped_fraction": int(totals["clipped"]) / (clients * max(1, size))}

    def facts(self, readers: str) -> Iterator[str]:
        yield f"{readers} the sum of {self.algorithm.summed_in_words}, and of any buffers."
        if self._bounded:
            yield (
                "The server learns how many values were clipped, and how many clients clipped much."
            )
        if not self._ranged:
            return
        weighed = ", times its examples" if self.algorithm.weighs_by_examples else ""
        yield (
            f"{readers} one more sum, from which each tensor's range and step are chosen. For each "
            f"tensor, a client adds the size of its largest change{weighed}, rounded up to a power "
            "of two. The sum's binary digits can show those powers of two, but not whose they are. "
            "Every client learns the steps. Weights with `bounds` are left out of this sum."
        )
        yield (
            f"Such a tensor is never clipped. Its step is at most 2**-{self._bits} of that "
            "sum, and its summed update is off by about half a step for each client at most."
        )


def _largest_in_rows(matrix: Any) -> Any:
    return np.maximum(matrix.max(axis=1), -matrix.min(axis=1))  # np.abs would copy it.
