import attrs
import numpy as np
import pytest

import fedcomp as fc
from fedcomp import ir
from tests.processes import output_of
from tests.programs import at_clients, at_server, count_over

INT, FLOAT = fc.TensorType(np.int32), fc.TensorType(np.float32)
X = ir.Reference("x", INT)
DOUBLE = fc.numpy_computation(lambda x: x * 2, np.int32).as_function()


@pytest.mark.parametrize(
    "build",
    [
        lambda: ir.Selection(X, 0),
        lambda: ir.Selection(ir.Struct([X]), 1),
        lambda: ir.Struct([("a", X), ("a", X)]),
        lambda: ir.Struct([X, ir.Reference("x", FLOAT)]),
        lambda: ir.Call(X, X),
        lambda: ir.Call(DOUBLE),
        lambda: ir.Call(DOUBLE, ir.Literal(1.0)),
        lambda: ir.Lambda(ir.Reference("x", FLOAT), X),
        lambda: ir.Block([("x", ir.Literal(1.0))], X),
        lambda: ir.Literal((1, 2)),
        lambda: ir.Intrinsic("federated_sum", at_server(np.int32)),
        lambda: ir.Intrinsic("federated_sum", at_clients(np.int32), {"typo": 1}),
        lambda: ir.Intrinsic("federated_value", INT),
        lambda: ir.Intrinsic("no_such_intrinsic", INT),
        lambda: ir.Intrinsic("homomorphic_sum", at_clients(np.int32)),
        lambda: ir.LocalComputation(DOUBLE.program, fc.FunctionType(np.float32, np.int32)),
    ],
)
def test_an_ill_typed_node_cannot_be_built(build):
    with pytest.raises(fc.TypeMismatchError):
        build()


def test_nodes_are_immutable():
    source = np.zeros(2, np.int32)
    literal = ir.Literal(source)
    source[0] = 1
    assert literal.value.tolist() == [0, 0]
    with pytest.raises(ValueError, match="read-only"):
        literal.value[0] = 1
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        X.name = "y"


def test_printed_form():
    assert str(count_over) == (
        "(%args: <temperatures={float32}@CLIENTS,threshold=float32@SERVER> -> let\n"
        "  %0 = federated_broadcast(%args.threshold) : float32@CLIENTS\n"
        "  %1 = federated_map(exceeds, <%args.temperatures, %0>) : {int32}@CLIENTS\n"
        "  %2 = federated_sum(%1) : int32@SERVER\n"
        "in %2)"
    )


def test_the_hash_follows_structure_and_not_lines_or_function_names():
    def scaled(factor):
        return fc.numpy_computation(lambda x: x * factor, np.float32)

    def named(x):
        return x * 2

    assert hash(scaled(2)) == hash(fc.numpy_computation(named, np.float32)) != hash(scaled(3))
    assert ir.Literal(np.int32(0)) != ir.Literal(np.float32(0)) != ir.Literal(np.float32([0]))


@pytest.mark.parametrize("seed", ["1", "2"])
def test_the_hash_is_the_same_in_another_process(seed):
    script = "from tests.programs import count_over; print(hash(count_over))"
    assert int(output_of("-c", script, PYTHONHASHSEED=seed)) == hash(count_over)


def test_a_shadowed_name_keeps_its_value_in_a_closure():
    body = ir.Block(
        [("x", ir.Literal(1)), ("f", ir.Lambda(None, X)), ("x", ir.Literal(2))],
        ir.Struct([ir.Call(ir.Reference("f", fc.FunctionType(None, INT))), X]),
    )
    assert ir.ConcreteComputation(ir.Lambda(None, body))() == (1, 2)


def test_nesting_past_the_limit_is_a_clear_error_and_up_to_it_runs():
    def wrapped(inner):
        return fc.federated_computation(lambda x: inner(x), np.int32)

    computation = fc.numpy_computation(lambda x: x + 1, np.int32)
    with pytest.raises(ValueError, match="levels deep"):
        for _ in range(100):
            computation = wrapped(computation)
    assert computation(1) == 2
    assert "lambda" in str(computation)
