"""Records what a `federated_computation`'s Python body does."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from fedcomp.core.containers import fields_of
from fedcomp.core.errors import (
    InvalidValueError,
    PlacementError,
    TracingError,
    TypeMismatchError,
    UnknownFieldError,
    located,
)
from fedcomp.core.location import user_location
from fedcomp.core.types import (
    FederatedType,
    FunctionType,
    StructType,
    TensorType,
    Type,
    is_plain_data,
    member_of,
)
from fedcomp.core.values import field_label, match_fields, to_tensor
from fedcomp.language.computation import PACKED, ConcreteComputation, pack_arguments
from fedcomp.language.context_stack import Context, entered_contexts, using_context
from fedcomp.language.nodes import (
    Block,
    Call,
    Lambda,
    Literal,
    Node,
    Reference,
    Selection,
    Struct,
    call_intrinsic,
)
from fedcomp.language.polymorphism import PolymorphicComputation


class Trace(Context):
    """The calls of one function's body, each bound to a name so that it runs once."""

    def __init__(self) -> None:
        # Primes keep a closure's names apart from those of the computations around it.
        self.suffix = "'" * len(active_traces())
        self.locals: list[tuple[str, Node]] = []

    def bind(self, node: Node) -> Value:
        name = f"%{len(self.locals)}{self.suffix}"
        self.locals.append((name, node))
        return Value(Reference(name, node.type), self)

    def call(self, function: Node, argument: Any, name: str) -> Value:
        assert isinstance(function.type, FunctionType)
        spec = function.type.parameter
        node = None if spec is None else to_node(argument, spec, f"The argument of {name}")
        return self.bind(Call(function, node, at=user_location()))

    def invoke(self, computation: ConcreteComputation, argument: Any) -> Value:
        return self.call(to_node(computation), argument, computation.__name__)


class Closure(ConcreteComputation):
    """A computation that uses values of the traces around it, and so lives only as they do."""

    def __init__(self, node: Node, name: str, owner: Trace) -> None:
        super().__init__(node, name)
        self.owner = owner


def active_traces() -> list[Trace]:
    return [context for context in entered_contexts() if isinstance(context, Trace)]


def current_trace(what: str) -> Trace:
    trace = next(reversed(entered_contexts()), None)
    if not isinstance(trace, Trace):
        raise TracingError(
            f"{what} can be used only directly in the body of a @federated_computation."
        )
    return trace


def trace_function(
    body: Callable[[Value | None], Any], parameter: Reference | None, name: str
) -> ConcreteComputation:
    enclosing, trace = active_traces(), Trace()
    if parameter:
        parameter = Reference(parameter.name + trace.suffix, parameter.type)
    with using_context(trace):
        returned = body(Value(parameter, trace) if parameter else None)
        if returned is None:
            raise InvalidValueError(f"{name} returned nothing. Add a return statement.")
        result = to_node(returned)
    node = Lambda(parameter, Block(trace.locals, result) if trace.locals else result)
    if not node.free:
        return ConcreteComputation(node, name)
    innermost = max(len(free) - len(free.rstrip("'")) for free in node.free)
    return Closure(node, name, enclosing[innermost])


def emit_intrinsic(name: str, argument: Node, **params: Any) -> Value:
    return current_trace(name).bind(call_intrinsic(name, argument, at=user_location(), **params))


def _check_alive(owner: Trace) -> None:
    if owner not in entered_contexts():
        raise TracingError(
            "This value belongs to a federated_computation whose body has ended. "
            "Return it from that computation, and pass it in as an argument."
        )


def to_node(value: Any, expected: Type | None = None, what: str = "The value") -> Node:
    """Turns traced values, computations, constants and containers of them into one node.

    With `expected`, constants take its dtypes, named fields are matched by name, and a
    polymorphic computation takes its parameter type.
    """
    if isinstance(value, Value):
        _check_alive(value._trace)
        return value._node if expected is None else conform(value._node, expected, what)
    if isinstance(value, PolymorphicComputation):
        if not isinstance(expected, FunctionType):
            raise TypeMismatchError(f"{value.__name__} needs parameter types to be used here.")
        value = value.specialise(expected.parameter)
    if isinstance(value, ConcreteComputation):
        if isinstance(value, Closure):
            _check_alive(value.owner)
        function = value.as_function()
        return function if expected is None else conform(function, expected, what)
    if isinstance(expected, TensorType) and not _holds_traced(value):
        return Literal(to_tensor(value, expected, what))
    if isinstance(expected, StructType):
        items = zip(expected.elements, match_fields(value, expected, what), strict=True)
        return Struct(
            (name, to_node(item, spec, field_label(what, name, index)))
            for index, ((name, spec), item) in enumerate(items)
        )
    fields = fields_of(value)
    if fields is not None:
        node: Node = Struct(((name, to_node(item)) for name, item in fields), type(value))
    elif callable(value):
        raise TypeMismatchError(
            f"{getattr(value, '__name__', 'This')} is a plain Python function. Decorate it with "
            "numpy_computation, tf_computation or python_computation."
        )
    else:
        node = Literal(value)
    return node if expected is None else conform(node, expected, what)


def _holds_traced(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(_holds_traced(item) for item in value)
    return isinstance(value, Value)


def conform(node: Node, expected: Type, what: str) -> Node:
    """Returns `node` as an `expected`, reordering named fields and zipping where needed."""
    if expected.is_assignable_from(node.type):
        return node
    arranged = arrange_fields(node, member_of(expected))
    if isinstance(expected, FederatedType) and isinstance(arranged, Struct):
        arranged = _zip_if_placed(arranged, expected)
    if expected.is_assignable_from(arranged.type):
        return arranged
    message = f"{what} should be {expected}, but is {node.type}."
    if is_plain_data(expected) and FederatedType in node.type.kinds:
        raise PlacementError(
            f"{message}\nTo apply a computation to a placed value, use federated_map."
        )
    if isinstance(expected, FederatedType) and is_plain_data(node.type):
        raise PlacementError(f"{message}\nPlace it with federated_value.")
    raise TypeMismatchError(message)


def _zip_if_placed(struct: Struct, expected: FederatedType) -> Node:
    try:
        zipped = call_intrinsic("federated_zip", struct)
    except TypeMismatchError:
        return struct
    if expected.all_equal:  # Zipping forgets that every client has the same value.
        try:
            return call_intrinsic("restructure", struct, type=expected)
        except TypeMismatchError:
            return struct
    return zipped


def arrange_fields(node: Node, expected: Type) -> Node:
    """Puts the named fields of a struct, placed or not, in the order that `expected` has."""
    actual, wanted = member_of(node.type), member_of(expected)
    if not isinstance(actual, StructType) or not isinstance(wanted, StructType):
        return node
    if len(actual) != len(wanted) or wanted.is_assignable_from(actual):
        return node
    by_name = None not in actual.names and set(actual.names) == set(wanted.names)
    order = [actual.names.index(name) for name in wanted.names] if by_name else range(len(actual))
    return Struct(
        (actual.names[index], arrange_fields(select(node, index), spec))
        for index, spec in zip(order, wanted, strict=True)
    )


def select(node: Node, index: int) -> Node:
    return node.items[index][1] if isinstance(node, Struct) else Selection(node, index)


class Value:
    """Stands for a value while a `federated_computation` is traced."""

    __slots__ = ("_node", "_trace")

    def __init__(self, node: Node, trace: Trace) -> None:
        self._node = node
        self._trace = trace

    @property
    def type_signature(self) -> Type:
        return self._node.type

    def _struct(self) -> StructType:
        struct = member_of(self._node.type)
        if not isinstance(struct, StructType):
            raise TracingError(
                f"A value of type {self._node.type} has no fields. To index a tensor, use a "
                "numpy_computation or a tf_computation.",
                user_location(),
            )
        return struct

    def __getattr__(self, name: str) -> Value:
        if name in self.__slots__:
            raise AttributeError(name)
        struct = member_of(self._node.type)
        if not isinstance(struct, StructType) or name not in struct.names:
            raise UnknownFieldError(
                f"{self._node.type} has no field named {name!r}.", user_location()
            )
        return self[name]

    def __getitem__(self, key: int | str | slice) -> Value:
        struct = self._struct()
        if isinstance(key, slice):
            kept = range(len(struct))[key]
            items = [(struct.names[index], select(self._node, index)) for index in kept]
            node: Node = Struct(items)
            if isinstance(self._node.type, FederatedType) and items:
                node = call_intrinsic("federated_zip", node)
            return Value(node, self._trace)
        with located():
            index = struct.index_of(key) if isinstance(key, str) else operator.index(key)
        if not -len(struct) <= index < len(struct):
            raise IndexError(f"{self._node.type} has no field {index}.")
        return Value(select(self._node, index % len(struct)), self._trace)

    def __len__(self) -> int:
        return len(self._struct())

    def __iter__(self) -> Iterator[Value]:
        return iter([self[index] for index in range(len(self))])

    def __call__(self, *args: Any, **kwargs: Any) -> Value:
        spec = self._node.type
        with located():
            if not isinstance(spec, FunctionType):
                raise TracingError(f"A value of type {spec} cannot be called.")
            name = PACKED if isinstance(spec.parameter, StructType) else "argument"
            argument = pack_arguments(spec, name, args, kwargs, "The function")
            return current_trace("A traced function").call(to_node(self), argument, "the function")

    def __bool__(self) -> NoReturn:
        raise TracingError(
            f"This {self._node.type} has no value yet, so Python cannot branch on it.\n"
            "Make the choice in a local computation, with np.where or tf.cond.",
            user_location(),
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TracingError(
            f"This {self._node.type} has no value yet, so Python cannot compute with it.\n"
            "Put the arithmetic in a numpy_computation, and apply that with federated_map.",
            user_location(),
        )

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __abs__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __matmul__ = __rmatmul__ = _refuse
    __int__ = __float__ = __index__ = __array__ = __array_ufunc__ = _refuse
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<traced value of type {self._node.type}>"
