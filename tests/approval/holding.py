"""Records all that the server gets, sends and computes."""

import contextlib

import attrs
import numpy as np

from fedcomp.deployment.transport import framing
from fedcomp.executors import eager


def leaves_of(value, seen):
    """Every array, number and string of bytes that can be reached from a value."""
    if isinstance(value, (np.ndarray, bytes, bytearray, memoryview, float)):
        yield value
    elif id(value) not in seen and not callable(value):
        seen[id(value)] = value
        if isinstance(value, dict):
            parts = value.values()
        elif isinstance(value, (list, tuple)):
            parts = value
        elif attrs.has(type(value)):
            parts = attrs.astuple(value, recurse=False)
        else:
            parts = getattr(value, "__dict__", {}).values()
        for part in [*parts]:
            yield from leaves_of(part, seen)


@contextlib.contextmanager
def recording(monkeypatch):
    """The server's state follows from its own random bytes and from these."""
    held, unpack, pack, resolve = [], framing.unpack_answer, framing.pack_task, eager._resolve

    def note(value):
        held.extend(np.asarray(leaf).tobytes() for leaf in leaves_of(value, {}))
        return value

    def received(header, blobs, kinds):
        note([header.SerializeToString(), *blobs])
        return unpack(header, blobs, kinds)

    def sent(task, encoder):
        packed = pack(task, encoder)
        note([packed.header.SerializeToString(), *packed.blobs])
        return packed

    with monkeypatch.context() as patch:
        patch.setattr(framing, "unpack_answer", received)
        patch.setattr(framing, "pack_task", sent)
        patch.setattr(eager, "_resolve", lambda *arguments: note(resolve(*arguments)))
        yield held
