import numpy as np
import pytest
import tensorflow as tf

from fedcomp.core.errors import FedcompError, FormatError, PrivacyError, TypeMismatchError
from fedcomp.core.types import SequenceType, TensorType
from fedcomp.local.composite import SequenceMap
from fedcomp.local.tensorflow import (
    ALLOWED_OPERATIONS,
    GraphProgram,
    call_program,
    check_operations,
)
from fedcomp.local.tensorflow.graphs import all_nodes, parse
from tests.local.tensorflow.tracing_helpers import Traced, received


def test_the_list_names_real_operations():
    assert {name for name in ALLOWED_OPERATIONS if not hasattr(tf.raw_ops, name)} == set()


def printing(x):
    tf.print(x)
    return x


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (tf.io.read_file, "ReadFile"),
        (tf.function(tf.io.matching_files), "MatchingFiles"),
        (lambda x: tf.data.Dataset.from_tensors(x).map(tf.io.read_file), "ReadFile"),
        (tf.data.TextLineDataset, "TextLineDataset"),
        (lambda x: tf.data.Dataset.range(2).cache(x), "CacheDataset"),
        (lambda x: tf.numpy_function(len, [x], tf.int64), "PyFunc"),
        (printing, "PrintV2"),
    ],
)
def test_operations_that_reach_outside_are_named(function, operation):
    program = Traced(function, np.str_).program
    assert any(name.startswith(operation) for name in program.operations())
    with pytest.raises(PrivacyError, match=operation):
        check_operations(program)


def test_only_a_graph_traced_here_may_write_a_file(tmp_path):
    def write(path):
        tf.io.write_file(path, "text")
        return path

    program, path = Traced(write, np.str_).program, tmp_path / "out"
    program.run([str(path)])
    path.unlink()
    with pytest.raises(PrivacyError, match="WriteFile"):
        received(program).run([str(path)])
    with pytest.raises(PrivacyError, match="WriteFile"):
        Traced(lambda x: call_program(received(program), [x]), np.str_)
    with pytest.raises(PrivacyError, match="WriteFile"):
        check_operations(SequenceMap(program, SequenceType(np.str_), SequenceType(np.str_)))
    assert not path.exists()


@pytest.fixture(scope="module")
def program():
    return Traced(lambda x: tf.function(tf.square)(x) + tf.Variable(1.0), np.float32).program


def node(graph, operation):
    return next(each for each in all_nodes(graph) if each.op == operation)


def call(graph):
    return node(graph, "PartitionedCall")


def rename_function(graph):
    graph.library.function[0].signature.name = call(graph).attr["f"].func.name = "Square"


EDITS = {
    "a function named Square": rename_function,
    "fn_0": lambda g: setattr(call(g), "op", "fn_0"),
    "a function named fn_0": lambda g: g.library.function.append(g.library.function[0]),
    "has not defined": lambda g: setattr(call(g).attr["f"].func, "name", "__inference_load_7"),
    "PartitionedCall of a function": lambda g: g.library.function[0].node_def.append(call(g)),
    "named device": lambda g: setattr(node(g, "Square"), "device", "/job:localhost/cpu:0"),
    "shared variable": lambda g: node(g, "VarHandleOp").attr.pop("shared_name"),
    "container": lambda g: setattr(node(g, "VarHandleOp").attr["container"], "s", b"kept"),
    "config_proto": lambda g: setattr(call(g).attr["config_proto"], "s", b"\x10\x01"),
    "_kernel": lambda g: setattr(node(g, "Square").attr["_kernel"], "s", b"other"),
    "of a handle": lambda g: setattr(node(g, "Const").attr["value"].tensor, "dtype", 20),
    "with attributes": lambda g: setattr(g.library.function[0].attr["_XlaMustCompile"], "b", True),
    "gradients": lambda g: g.library.gradient.add(function_name="fn_0", gradient_func="ReadFile"),
}


@pytest.mark.parametrize("objection", EDITS)
def test_edited_graphs_are_refused(program, objection):
    assert received(program).run([np.float32(3)]) == [10]
    graph = parse(program)
    EDITS[objection](graph)
    with pytest.raises(PrivacyError, match=objection):
        received(program, graph.SerializeToString()).run([np.float32(3)])


@pytest.mark.parametrize("data", [b"", b"\xff\xff", b"\x0a\x7f"])
def test_damaged_graphs_give_a_format_error(program, data):
    with pytest.raises(FormatError):
        received(program, data).run([np.float32(3)])
    with pytest.raises(FormatError):
        received(program, data).to_tensor_program()


@pytest.mark.parametrize(
    "claimed", [TensorType(np.int32), TensorType(np.float32, [2]), SequenceType(np.float32)]
)
def test_results_are_checked_against_the_declared_types(program, claimed):
    names = program.input_names, program.output_names
    false = GraphProgram("false", program.input_types, (claimed,), program.graph, *names)
    with pytest.raises((FormatError, TypeMismatchError)):
        false.run([np.float32(3)])
    with pytest.raises(FedcompError):
        false.to_tensor_program()


@pytest.mark.parametrize("names", [(), ("a", "b"), ("a:0",), (1,), ("output_0",)])
def test_names_are_checked_when_built(program, names):
    with pytest.raises(FormatError):
        GraphProgram("f", program.input_types, program.output_types, b"", names, ("output_0",))
