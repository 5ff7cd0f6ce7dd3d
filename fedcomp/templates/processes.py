"""Pairs of computations, `initialize` and `next`, whose types are checked to fit together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import fedcomp as fc
from fedcomp.core.types import Placement, member_of


class MeasuredProcessOutput(NamedTuple):
    """The next round's `state`, this round's `result`, and `measurements` for people to watch."""

    state: Any
    result: Any
    measurements: Any


class IterativeProcess:
    """`initialize()` gives a state, and `next(state, ...)` the next one, alone or first of several.

    `next_is_multi_arg` says whether the state is only the first parameter of `next_fn`. By default
    the types decide.
    """

    def __init__(
        self,
        initialize_fn: fc.Computation,
        next_fn: fc.Computation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        first = signature_of(initialize_fn, "initialize_fn")
        step = signature_of(next_fn, "next_fn")
        if first.parameter is not None:
            raise fc.TypeMismatchError(
                f"initialize_fn must take no argument, but it takes {first.parameter}."
            )
        state = _state_parameter(step.parameter, first.result, next_is_multi_arg)
        if not any(map(state.is_assignable_from, [step.result, *_fields(step.result)[:1]])):
            raise fc.TypeMismatchError(
                f"next_fn must return the state, {state}, alone or as the first of its results. "
                f"It returns {step.result}."
            )
        self._initialize, self._next, self._state_type = initialize_fn, next_fn, state

    @property
    def initialize(self) -> fc.Computation:
        return self._initialize

    @property
    def next(self) -> fc.Computation:
        return self._next

    @property
    def state_type(self) -> fc.Type:
        return self._state_type


class MeasuredProcess(IterativeProcess):
    """An iterative process whose `next` returns a MeasuredProcessOutput."""

    def __init__(
        self,
        initialize_fn: fc.Computation,
        next_fn: fc.Computation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg)
        result = next_fn.type_signature.result
        output = member_of(result)
        if (
            not isinstance(output, fc.StructType)
            or output.names != MeasuredProcessOutput._fields
            or not self.state_type.is_assignable_from(_fields(result)[0])
        ):
            raise fc.TypeMismatchError(
                "next_fn must return MeasuredProcessOutput(state, result, measurements), but it "
                f"returns {result}."
            )


class AggregationProcess(MeasuredProcess):
    """`next(state, value)` or `next(state, value, weight)`, from the clients to the server."""

    def __init__(self, initialize_fn: fc.Computation, next_fn: fc.Computation) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        count = len(_fields(next_fn.type_signature.parameter)) - 1
        if not count:
            raise fc.TypeMismatchError("next_fn must take the clients' value after the state.")
        names = ["value", "weight", *(f"value_{index}" for index in range(2, count))]
        check_placements(self, dict.fromkeys(names[:count], fc.CLIENTS))

    @property
    def is_weighted(self) -> bool:
        return len(_fields(self.next.type_signature.parameter)) == 3


class EstimationProcess(IterativeProcess):
    """An iterative process whose `report(state)` gives an estimate, such as a clipping norm."""

    def __init__(
        self,
        initialize_fn: fc.Computation,
        next_fn: fc.Computation,
        report_fn: fc.Computation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg)
        parameter = signature_of(report_fn, "report_fn").parameter
        if parameter is None or not parameter.is_assignable_from(self.state_type):
            raise fc.TypeMismatchError(
                f"report_fn must take the state, {self.state_type}, but it takes "
                f"{parameter or 'no argument'}."
            )
        self._report, self._next_is_multi_arg = report_fn, next_is_multi_arg

    @property
    def report(self) -> fc.Computation:
        return self._report

    def map(self, map_fn: fc.Computation) -> EstimationProcess:
        """Returns the process that reports `map_fn` of this one's estimate."""

        def report(state: Any) -> Any:
            return map_fn(self.report(state))

        mapped = fc.federated_computation(report, self.state_type)
        return EstimationProcess(self.initialize, self.next, mapped, self._next_is_multi_arg)


def signature_of(computation: object, name: str) -> fc.FunctionType:
    if not isinstance(computation, fc.Computation):
        raise fc.TypeMismatchError(
            f"{name} must be a computation with declared parameter types, not {computation!r}.\n"
            "Decorate it with @fc.federated_computation(*types)."
        )
    return computation.type_signature


def _fields(spec: fc.Type | None) -> list[fc.Type]:
    """The fields of a struct, placed if it is. Any other type has none."""
    if isinstance(spec, fc.FederatedType):
        return [fc.FederatedType(t, spec.placement, spec.all_equal) for t in _fields(spec.member)]
    return list(spec) if isinstance(spec, fc.StructType) else []


def _state_parameter(
    parameter: fc.Type | None, initial: fc.Type, is_multi_arg: bool | None
) -> fc.Type:
    candidates = []
    if parameter is not None and not is_multi_arg:
        candidates.append(parameter)
    if isinstance(parameter, fc.StructType) and is_multi_arg is not False:
        candidates += _fields(parameter)[:1]
    for candidate in candidates:
        if candidate.is_assignable_from(initial):
            return candidate
    position = "the first of several parameters" if is_multi_arg else "its first parameter"
    raise fc.TypeMismatchError(
        f"next_fn must take the state that initialize_fn gives, {initial}, as {position}. "
        f"It takes {parameter or 'no argument'}."
    )


def check_placements(
    process: IterativeProcess, inputs: Mapping[str, Placement], **outputs: Placement
) -> None:
    """`next` takes the state and `inputs`. The state, and outputs not named, are at SERVER."""
    signature, kind = process.next.type_signature, type(process).__name__
    parameters = {"state": fc.SERVER, **inputs}
    if len(given := _fields(signature.parameter)) != len(parameters):
        raise fc.TypeMismatchError(
            f"The `next` of a {kind} takes ({', '.join(parameters)}), not {signature.parameter}."
        )
    result: Any = member_of(signature.result)
    checks = [
        *zip(
            (f"The parameter `{name}`" for name in parameters),
            given,
            parameters.values(),
            strict=True,
        ),
        *(
            (f"The returned `{name}`", spec, outputs.get(name, fc.SERVER))
            for name, spec in zip(result.names, _fields(signature.result), strict=True)
        ),
    ]
    for what, spec, placement in checks:
        if not isinstance(spec, fc.FederatedType) or spec.placement is not placement:
            raise fc.PlacementError(
                f"{what} of this {kind} must be placed at {placement}, but is {spec}.\n"
                "Place a value with federated_value, and join several with federated_zip."
            )
