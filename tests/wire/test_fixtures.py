"""Files of format version 1, which every release must load."""

import json

import pytest

import fedcomp as fc
from fedcomp.wire.schema.document_pb2 import Entry
from tests.wire.forging import take_apart
from tests.wire.make_fixtures import FIXTURES, outcome

EXPECTED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", EXPECTED)
def test_version_1(name):
    assert outcome(name, fc.load(FIXTURES / f"{name}.fc")) == EXPECTED[name]


def test_the_fixtures_hold_every_kind_of_entry():
    tables = [take_apart((FIXTURES / f"{name}.fc").read_bytes())[1] for name in EXPECTED]
    kinds = {entry.WhichOneof("kind") for table in tables for entry in table.entries}
    assert kinds == {field.name for field in Entry.DESCRIPTOR.fields}
