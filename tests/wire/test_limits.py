"""Bad documents. Most of the small ones would take years or terabytes if they were let in."""

import struct
from pathlib import Path

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.wire import documents, envelope, limits
from fedcomp.wire.envelope import Kind
from fedcomp.wire.schema.types_pb2 import DTYPE_BOOL, DTYPE_INT8, DTYPE_STR
from tests.wire import programs
from tests.wire.forging import INT32, forge, items

DOCUMENT = documents.encode(programs.count_over)
X = {"reference": {"name": "x", "type": 1}}


def refused(document, reason):
    with pytest.raises(fc.FormatError, match=reason):
        documents.decode(document)


def tensor(dtype, *shape):
    return {"tensor": {"dtype": dtype, "shape": shape}}


def doubling_types(count):
    return [INT32, *({"struct_type": {"elements": items(n, n)}} for n in range(1, count + 1))]


def test_every_truncation():
    for length in range(len(DOCUMENT)):
        refused(DOCUMENT[:length], "cut short")
    refused(DOCUMENT + b"\0", "bytes after its end")


def test_a_change_to_any_byte():
    for index in range(len(DOCUMENT)):
        refused(DOCUMENT[:index] + bytes([DOCUMENT[index] ^ 1]) + DOCUMENT[index + 1 :], None)


def test_a_newer_version():
    refused(DOCUMENT[:8] + b"\2\0" + DOCUMENT[10:], "version 2.*Upgrade fedcomp")


def test_a_field_that_this_release_does_not_know():
    kind, table, data = envelope.unwrap(DOCUMENT)
    refused(envelope.wrap(kind, bytes(table) + b"\x78\x01", [data]), "does not know")


@pytest.mark.parametrize("sizes", [(2**24 + 1, 0), (0, 2**36 + 1)])
def test_an_oversized_file_is_refused_by_its_header(sizes, tmp_path):
    (tmp_path / "big.fc").write_bytes(DOCUMENT[:12] + struct.pack("<QQI", *sizes, 0))
    with pytest.raises(fc.FormatError, match="The limit on"):
        fc.load(tmp_path / "big.fc")


def test_too_many_entries(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ITEMS", 1000)
    refused(envelope.wrap(Kind.TYPE, b"\x0a\0" * (limits.MAX_ITEMS + 1), []), "limit on entries")


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ([], "does not end with"),
        ([INT32], "does not end with"),
        ([{"sequence_type": {"element": 1}}], "does not come before it"),
        ([INT32, {"literal": {"value": 1}}], "a TensorType where"),
        ([INT32, X, {"call": {"function": 2}}], "int32 cannot be called"),
        ([INT32, X, {"selection": {"source": 2}}], "no field 0"),
        ([INT32, {"intrinsic": {"name": "federated_sum", "argument_type": 1}}], "no placement"),
        (
            [INT32, X, {"function": {"body": 2}}, {"computation": {"function": 3}}],
            "nothing defines",
        ),
        (
            [INT32, {"struct_type": {"elements": items(1), "container": {"kind": 3}}}],
            "needs a name",
        ),
        ([INT32, {"reference": {"name": "x" * 4097, "type": 1}}], "characters of a name"),
    ],
)
def test_ill_formed(entries, reason):
    refused(forge(Kind.COMPUTATION, entries), reason)


def test_a_value_must_have_its_type():
    entries = [INT32, tensor(DTYPE_INT8), {"value": {"type": 1, "leaves": [2]}}]
    refused(forge(Kind.VALUE, entries, b"\0"), "should be int32, but is int8")


@pytest.mark.parametrize(
    ("entry", "data", "reason"),
    [
        (tensor(DTYPE_INT8, 2**39), b"", "more cells than"),
        (tensor(DTYPE_INT8, 0, 2**63), b"", "a tensor's cells"),
        (tensor(DTYPE_INT8, *[1] * 33), b"\0", "axes"),
        (tensor(DTYPE_INT8), b"\0\0", "belongs to no tensor"),
        (tensor(DTYPE_BOOL), b"\2", "0 or 1"),
        (tensor(DTYPE_STR, 2), struct.pack("<QQ", 2**64 - 1, 1), "more cells than"),
        ({"sequence": {"length": 2**60}}, b"", "tensors in sequences"),
        ({"sequence": {"length": 3_000_000}}, b"", "steps"),
        ({"tensor_type": {"dtype": DTYPE_INT8, "shape": [2**30, 2**30]}}, b"", "a tensor's cells"),
    ],
)
def test_declared_sizes(entry, data, reason):
    refused(forge(Kind.LEAF, [entry], data), reason)


def test_deep_nesting():
    types = [INT32, *({"struct_type": {"elements": items(n)}} for n in range(1, 5000))]
    assert str(documents.decode(forge(Kind.TYPE, types[:64]))) == "<" * 63 + "int32" + ">" * 63
    refused(forge(Kind.TYPE, types), "Entry 65 .*nesting of a type is 64")
    blocks = [INT32, X, *({"block": {"result": n}} for n in range(2, 5000))]
    refused(forge(Kind.COMPUTATION, blocks), "120 levels")
    tuples = [{"tuple": {"items": [n]}} for n in range(5000)]
    refused(forge(Kind.COMPUTATION, tuples), "nesting of programs and tuples")
    routines = [{"routine": {"calls": [{"program": n}] * bool(n)}} for n in range(5000)]
    refused(forge(Kind.COMPUTATION, routines), "nesting of programs and tuples")


def test_saving_refuses_what_loading_would():
    value = 1
    for _ in range(64):
        value = [value]
    with pytest.raises(fc.FormatError, match="nesting of a type"):
        documents.encode(value)


def test_shared_parts_that_double_at_each_level():
    refused(forge(Kind.TYPE, doubling_types(60)), "parts of a type")
    structs = [INT32, X, *({"struct": {"items": items(n, n)}} for n in range(2, 60))]
    refused(forge(Kind.COMPUTATION, structs), "parts of a type")
    blocks = [INT32, X, *({"block": {"locals": items(n), "result": n}} for n in range(2, 60))]
    refused(forge(Kind.COMPUTATION, blocks), "nodes, counting each use")
    tuples = [{"tuple": {"items": [n, n]}} for n in range(60)]
    refused(forge(Kind.COMPUTATION, tuples), "steps")
    routines = [{"routine": {"calls": [{"program": n}] * 2 * bool(n)}} for n in range(60)]
    refused(forge(Kind.COMPUTATION, routines), "steps")


def test_a_large_part_that_is_used_many_times():
    literals = [tensor(DTYPE_INT8, 2**20), *[{"literal": {"value": 1}}] * 1000]
    refused(forge(Kind.COMPUTATION, literals, bytes(2**20)), "steps")
    large = {"reference": {"name": "x", "type": 17}}
    blocks = [{"block": {"locals": items(*[18] * 10_000), "result": 18}}]
    refused(forge(Kind.COMPUTATION, [*doubling_types(16), large, *blocks]), "steps")


def test_an_error_that_would_print_a_large_type_many_times():
    call = {"program": 19, "operands": [0] * 10_000}
    routines = [{"routine": {}}, {"routine": {"input_types": [18], "calls": [call]}}]
    entries = [*doubling_types(16), {"sequence_type": {"element": 17}}, *routines]
    refused(forge(Kind.COMPUTATION, entries), "steps")


@pytest.mark.parametrize("kind", ["bounds", "range"])
def test_a_row_and_a_column_that_broadcast_to_a_huge_square(kind):
    ends = [tensor(DTYPE_INT8, 2**19, 1), tensor(DTYPE_INT8, 2**19)]
    entries = [*ends, {kind: {"low": 1, "high": 2, "step": 2}}]
    refused(forge(Kind.COMPUTATION, entries, bytes(2**20)), "steps")


def test_a_large_constant_that_an_honest_program_uses_many_times(monkeypatch):
    monkeypatch.setattr(limits, "BASE_STEPS", 0)
    weights = np.ones(2**14)

    @fc.numpy_computation(np.float64)
    def grow(x):
        for _ in range(200):
            x = x + weights.copy()
        return x

    assert documents.decode(documents.encode(grow))(0.0)[0] == 200


def test_the_docs_state_each_limit():
    page = (Path(__file__).parents[2] / "docs" / "format.md").read_text(encoding="utf-8")
    for name, limit in vars(limits).items():
        if name.startswith(("MAX_", "BASE_")):
            assert f"{limit:,}" in page, name
