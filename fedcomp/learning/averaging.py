"""The ways in which the sites' updates become one mean. Each way is one class."""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp import aggregators
from fedcomp.core.types import member_of
from fedcomp.core.values import nest, to_leaves
from fedcomp.learning.algorithm import Algorithm
from fedcomp.learning.arrays import Arrays
from fedcomp.learning.groups import Group, Role
from fedcomp.learning.history import to_plain


@attrs.frozen(eq=False)
class Contributions:
    """A round's traced values. `updates`, `weight` and `others` are at CLIENTS.

    `others` has the buffers and the metrics. They go into the last sum of a round, so that a round
    which fails before that has opened none of them.
    """

    updates: Mapping[str, Any]
    weight: Any
    others: dict[str, Any]
    given: Any
    state: Any


@attrs.frozen(eq=False)
class Sums:
    """`updates` is what `means` takes. `outputs` join the round's result."""

    updates: Any
    others: Any
    outputs: dict[str, Any] = attrs.field(factory=dict)


@attrs.frozen(eq=False, slots=False)
class Averaging(abc.ABC):
    algorithm: Algorithm

    @property
    def groups(self) -> dict[str, Group]:
        return self.algorithm.updated

    @abc.abstractmethod
    def add_up(self, contributions: Contributions) -> Sums:
        """Traced: sums the updates, and the others."""

    @abc.abstractmethod
    def means(self, sums: Any, divisor: Any) -> dict[str, Any]:
        """NumPy code, which runs wherever the model is stepped."""

    @abc.abstractmethod
    def facts(self, readers: str) -> Iterator[str]:
        """What it reveals. `readers` says who learns the sums, as in "The server learns"."""

    def divisor(self, total_weight: Any, given: Any) -> Any:
        return total_weight

    @property
    def hides_totals(self) -> bool:
        """Whether the server is kept from every exact sum, and from knowing who failed."""
        return False

    @property
    def noise(self) -> float | None:
        """The scale of the noise that the key holders add."""
        return None

    @property
    def second_try(self) -> Averaging | None:
        """How to sum once a client was lost in the second exchange, if that is safe."""
        return None

    def under(self, policy: fc.Encryption | None) -> Averaging:
        """Itself, with whatever it leaves to the context settled."""
        return self

    def in_force(self) -> contextlib.AbstractContextManager[Any]:
        return fc.adding_noise(self.noise) if self.noise else contextlib.nullcontext()

    @property
    def settings(self) -> dict[str, Any]:
        return {}

    @property
    def given_type(self) -> dict[str, Any]:
        return {}

    def given(self, count_asked: Callable[[], int]) -> dict[str, Any]:
        """What the server brings to a round."""
        return {}

    def report(self, result: Mapping[str, Any]) -> dict[str, Any]:
        """Its metrics, from a round's result."""
        return {"clipped_fraction": 0.0}

    @property
    def state_type(self) -> fc.Type:
        return fc.to_type(())

    def first_state(self) -> Any:
        return ()

    def state_from(self, arrays: Arrays) -> Any:
        return nest(member_of(self.state_type), arrays.values())

    def arrays_of(self, state: Any) -> Arrays:
        leaves = to_leaves(state, member_of(self.state_type))
        return {str(index): np.asarray(leaf) for index, leaf in enumerate(leaves)}


@attrs.frozen(eq=False, slots=False)
class ByAggregator(Averaging):
    """An AggregationProcess takes the updates by name, and in at least float32."""

    process: Any

    @classmethod
    def of(cls, algorithm: Algorithm, factory: Any) -> ByAggregator:
        layout = algorithm.layout
        stepped = {name: layout.initial[name] for name in layout.names(Role.STEPPED)}
        updates = fc.to_type(
            {n: (np.promote_types(a.dtype, np.float32), a.shape) for n, a in stepped.items()}
        )
        if isinstance(factory, aggregators.WeightedAggregationFactory):
            process = factory.create(updates, fc.TensorType(np.float64))
        elif isinstance(factory, aggregators.UnweightedAggregationFactory):
            process = factory.create(updates)
        else:
            raise fc.TypeMismatchError(
                "`aggregator` is a factory, such as fc.aggregators.MeanFactory(), not a "
                f"{type(factory).__name__}."
            )
        output: Any = process.next.type_signature.result
        if (result := output["result"].member) != updates:
            raise fc.TypeMismatchError(f"The aggregator must give {updates}, but gives {result}.")
        return cls(algorithm, process)

    def add_up(self, contributions: Contributions) -> Sums:
        @fc.numpy_computation
        def by_name(updates: Any, weight: Any) -> Any:
            tensors: dict[str, Any] = {}
            for key, group in self.groups.items():
                tensors |= group.vector.split(updates[key].astype(group.slot_dtype))
            names = self.algorithm.layout.names(Role.STEPPED)
            return {name: tensors[name] for name in names}, weight.astype(np.float64)

        others = fc.federated_sum(contributions.others)
        updates, weight = fc.federated_map(by_name, (contributions.updates, contributions.weight))
        arguments = (updates, weight) if self.process.is_weighted else (updates,)
        output = self.process.next(contributions.state, *arguments)
        outputs = {"state": output.state, "measurements": output.measurements}
        return Sums(output.result, others, outputs)

    def means(self, sums: Any, divisor: Any) -> dict[str, Any]:
        return {key: group.join(sums).astype(group.work) for key, group in self.groups.items()}

    def facts(self, readers: str) -> Iterator[str]:
        yield "The aggregator decides what is summed of the updates, as listed above."

    @property
    def settings(self) -> dict[str, Any]:
        return {"aggregator": str(self.state_type)}

    def report(self, result: Mapping[str, Any]) -> dict[str, Any]:
        return {**super().report(result), "aggregator": to_plain(result["measurements"])}

    @property
    def state_type(self) -> fc.Type:
        return fc.to_type(self.process.state_type)

    def first_state(self) -> Any:
        with fc.local_context():  # It is the server's own affair.
            return self.process.initialize()


def named(label: str, value: Any, bounds: fc.Bounds) -> Any:
    """Applies bounds to a value at CLIENTS. Their error then names `label`."""
    return fc.bounded(fc.federated_zip({label: value}), bounds)[label]
