import tracemalloc

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.wire import decode_leaf, decode_type, encode_leaf, encode_type

DTYPES = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16 >f8 >i2".split()  # noqa: SIM905


def assert_same(actual, expected):
    if isinstance(expected, list):
        assert type(actual) is list and len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert type(actual) is np.ndarray and not actual.flags.writeable and actual.flags.aligned
        assert actual.dtype == expected.dtype.newbyteorder("=") and actual.shape == expected.shape
        assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors(dtype):
    cells = np.arange(24).astype(dtype).reshape(2, 3, 4)
    for array in (
        cells,
        cells.T,
        cells[:, ::-2],
        cells[:0],
        cells[1, 2, 3, ...],
        np.broadcast_to(cells[0, 0], (2, 4)),
    ):
        assert_same(decode_leaf(encode_leaf(array)), array)


def test_floats_keep_every_bit():
    bits = np.array([0x7FC00001, 0x80000000, 0xFF800000, 1], np.uint32)
    assert decode_leaf(encode_leaf(bits.view(np.float32))).tobytes() == bits.tobytes()


@pytest.mark.parametrize(
    "leaf",
    [
        np.array(b"\0\xff\0", object),
        np.array([[b"", b"ab"], [b"c", b""]], object).T,
        np.empty((0, 2), object),
        [],
        [[], []],
        [
            [np.arange(n, dtype=np.int8), np.array(b"x" * n, object), np.array(n / 2)]
            for n in (3, 3, 0, 1, 3)
        ],
    ],
)
def test_strings_and_sequences(leaf):
    assert_same(decode_leaf(encode_leaf(leaf)), leaf)


def test_any_buffer_will_do():
    array = np.arange(5.0)
    assert_same(decode_leaf(bytearray(encode_leaf(array))), array)
    assert_same(decode_leaf(memoryview(b"x" + encode_leaf(array))[1:]), array)


def test_a_large_tensor_is_copied_once_to_encode_and_never_to_decode():
    array = np.ones(2**22)
    encode_leaf(array[:1])
    tracemalloc.start()
    data = encode_leaf(array)
    decoded = decode_leaf(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.1 * array.nbytes and np.array_equal(decoded, array)


@pytest.mark.parametrize(
    "leaf",
    [
        3,
        np.array([None]),
        np.array(["text"]),
        np.ma.masked_all(2),
        np.zeros(1, "M8[s]"),
        [[np.ones(1)], []],
        [np.ones(1)],
    ],
)
def test_what_is_no_leaf(leaf):
    with pytest.raises(fc.TypeMismatchError):
        encode_leaf(leaf)


def test_one_kind_cannot_pass_for_another():
    spec = fc.TensorType(np.int32)
    assert decode_type(encode_type(spec)) == spec
    with pytest.raises(fc.FormatError, match="holds a type, not a leaf"):
        decode_leaf(encode_type(spec))
