"""Builds documents by hand, with a checksum that matches."""

from fedcomp.wire import envelope
from fedcomp.wire.schema import types_pb2
from fedcomp.wire.schema.document_pb2 import Entry, Table

INT32 = {"tensor_type": {"dtype": types_pb2.DTYPE_INT32}}


def forge(kind, entries, data=b""):
    """Each entry is a dict of one Entry's fields."""
    table = Table(entries=[Entry(**entry) for entry in entries])
    return envelope.wrap(kind, table.SerializeToString(), [data])


def take_apart(document):
    kind, table, data = envelope.unwrap(document)
    return kind, Table.FromString(bytes(table)), bytes(data)


def items(*numbers):
    return [{"entry": number} for number in numbers]
