"""The kinds of process that a learning algorithm is made of, each with its types checked."""

from __future__ import annotations

import abc
from collections import OrderedDict
from typing import Any, NamedTuple

import fedcomp as fc
from fedcomp.core.types import member_of
from fedcomp.templates import IterativeProcess, MeasuredProcess
from fedcomp.templates.processes import check_placements, signature_of


class ModelWeights(NamedTuple):
    trainable: Any
    non_trainable: Any


class ClientResult(NamedTuple):
    """`update` is a gradient: the server subtracts a multiple of its mean from the weights."""

    update: Any
    update_weight: Any


class LearningProcessOutput(NamedTuple):
    state: Any
    metrics: Any


class _Tunable(IterativeProcess):
    """`get_hparams(state)` reads settings that the state holds, and `set_hparams` changes them."""

    def _tune_by(self, getter: fc.Computation | None, setter: fc.Computation | None) -> None:
        state = member_of(self.state_type)
        if getter is None and setter is None:
            getter = fc.numpy_computation(lambda state: OrderedDict(), state)
            none = getter.type_signature.result
            setter = fc.numpy_computation(lambda state, hparams: state, state, none)
        _check_accessors(state, getter, setter, "get_hparams_fn", "set_hparams_fn")
        self.get_hparams: Any = getter
        self.set_hparams: Any = setter


class DistributionProcess(MeasuredProcess):
    """`next(state, weights)` takes the server's weights to the clients."""

    def __init__(self, initialize_fn: fc.Computation, next_fn: fc.Computation) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        check_placements(self, {"weights": fc.SERVER}, result=fc.CLIENTS)


class _TunableBlock(MeasuredProcess, _Tunable, abc.ABC):
    def __init__(
        self,
        initialize_fn: fc.Computation,
        next_fn: fc.Computation,
        *,
        get_hparams_fn: fc.Computation | None = None,
        set_hparams_fn: fc.Computation | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        self._check_next()
        self._tune_by(get_hparams_fn, set_hparams_fn)

    @abc.abstractmethod
    def _check_next(self) -> None: ...


class ClientWorkProcess(_TunableBlock):
    """`next(state, weights, data)` gives a ClientResult at each client."""

    def _check_next(self) -> None:
        check_placements(self, {"weights": fc.CLIENTS, "data": fc.CLIENTS}, result=fc.CLIENTS)
        result = member_of(_fields_of_result(self.next)[1])
        if not isinstance(result, fc.StructType) or result.names != ClientResult._fields:
            raise fc.TypeMismatchError(
                "The `result` of a ClientWorkProcess is ClientResult(update, update_weight), not "
                f"{result}."
            )


class FinalizerProcess(_TunableBlock):
    """`next(state, weights, update)` gives the server's new weights."""

    def _check_next(self) -> None:
        check_placements(self, {"weights": fc.SERVER, "update": fc.SERVER}, result=fc.SERVER)


class LearningProcess(_Tunable):
    """`next(state, data)` runs a round, and returns a LearningProcessOutput."""

    def __init__(
        self,
        initialize_fn: fc.Computation,
        next_fn: fc.Computation,
        get_model_weights: fc.Computation,
        set_model_weights: fc.Computation,
        *,
        get_hparams_fn: fc.Computation | None = None,
        set_hparams_fn: fc.Computation | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        if getattr(_fields_of_result(next_fn), "names", ()) != LearningProcessOutput._fields:
            raise fc.TypeMismatchError(
                "next_fn must return LearningProcessOutput(state, metrics), but it returns "
                f"{next_fn.type_signature.result}."
            )
        check_placements(self, {"data": fc.CLIENTS})
        accessors = (get_model_weights, set_model_weights, "get_model_weights", "set_model_weights")
        _check_accessors(member_of(self.state_type), *accessors)
        self.get_model_weights, self.set_model_weights = get_model_weights, set_model_weights
        self._tune_by(get_hparams_fn, set_hparams_fn)


def _fields_of_result(computation: fc.Computation) -> Any:
    return member_of(computation.type_signature.result)


def _check_accessors(state: fc.Type, getter: Any, setter: Any, *names: str) -> None:
    part = signature_of(getter, names[0]).result
    wanted = fc.FunctionType(state, part), fc.FunctionType(fc.StructType([state, part]), state)
    for accessor, spec, name in zip((getter, setter), wanted, names, strict=True):
        found = signature_of(accessor, name)
        if not spec.is_assignable_from(found):
            raise fc.TypeMismatchError(f"{name} must have the type {spec}, not {found}.")
