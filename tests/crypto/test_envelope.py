"""The envelope, with a scheme of the test's own and with TFHE's released bytes."""

import hashlib
import struct
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedcomp.core.errors import CryptoError
from fedcomp.crypto.envelope import Envelope, Gmac, MessageKind, split_body
from fedcomp.crypto.tfhe.runtime import messages


class Kind(MessageKind):
    NOTE = 1, "note"
    REPLY = 2, "reply"


class Header(NamedTuple):
    number: int


@pytest.fixture(params=[Gmac, hashlib.sha256])
def envelope(request):
    return Envelope(
        scheme="test",
        magic=b"TS",
        version=3,
        header_type=Header,
        header_struct=struct.Struct("<I"),
        checksum=request.param,
    )


@pytest.mark.parametrize("body_bytes", [0, 3, 7, 100])
def test_the_stated_size_changes_nothing(envelope, body_bytes):
    data = envelope.wrap(Kind.NOTE, Header(9), [b"abc", np.array([1, 2], "<u2").data], body_bytes)
    message = envelope.unwrap(Kind.NOTE, data)
    assert len(data) == envelope.overhead + 7
    assert message.header == Header(9)
    assert split_body(Kind.NOTE, message.body, [3, 4]) == [b"abc", b"\1\0\2\0"]
    with pytest.raises(CryptoError, match="holds 7 bytes, not 6"):
        split_body(Kind.NOTE, message.body, [3, 3])


def test_every_flipped_byte_and_every_cut_is_refused(envelope):
    data = envelope.wrap(Kind.NOTE, Header(9), [b"body"])
    for at in range(len(data)):
        for bad in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(CryptoError, match="The note is damaged"):
                envelope.unwrap(Kind.NOTE, bad)


def test_another_kind_scheme_or_version_is_named(envelope):
    data = envelope.wrap(Kind.NOTE, Header(9), [])
    for reader, kind, words in [
        (envelope, Kind.REPLY, "in place of the reply"),
        (attrs.evolve(envelope, magic=b"XX"), Kind.NOTE, "not a test message"),
        (attrs.evolve(envelope, version=4), Kind.NOTE, "version 3, not 4"),
    ]:
        with pytest.raises(CryptoError, match=words):
            reader.unwrap(kind, data)


def test_a_large_body_is_held_once(envelope):
    size = 20 * 2**20
    tracemalloc.start()
    data = envelope.wrap(Kind.NOTE, Header(0), (bytes(2**20) for _ in range(20)), size)
    body = envelope.unwrap(Kind.NOTE, data).body
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert body.obj is data
    assert peak < 1.2 * size


def test_a_released_tfhe_result_is_written_again_byte_for_byte():
    data = (Path(__file__).parents[1] / "circuits/fixtures/winner.result").read_bytes()
    message = messages.read(messages.Kind.RESULT, data)
    assert message.header == (data[5:21], int.from_bytes(data[21:25], "little"))
    assert messages.write(messages.Kind.RESULT, message.header, message.body) == data


def test_a_tfhe_body_outlives_a_change_to_the_callers_buffer():
    buffer = bytearray(messages.write(messages.Kind.UPLOAD, messages.Header(bytes(16)), b"body"))
    body = messages.read(messages.Kind.UPLOAD, buffer).body
    buffer[-1] = 0
    assert body == b"body"


@pytest.mark.parametrize("sizes", [(), (2**14,), (2**14 + 1,), (48, 2**14 - 48), (48, 2**14, 1)])
def test_gmac_is_the_same_in_one_call_and_as_a_stream(sizes):
    parts, checksum = [*map(np.random.default_rng(0).bytes, sizes)], Gmac()
    for part in parts:
        checksum.update(part)
    assert checksum.digest() == AESGCM(bytes(16)).encrypt(bytes(12), b"", b"".join(parts))
