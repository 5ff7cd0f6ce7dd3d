"""What the server, the key holder and a client each do with a circuit."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import Any, Self

import attrs

from fedcomp.circuits import archive
from fedcomp.circuits.archive import as_bytes
from fedcomp.circuits.blueprint import Blueprint, compile_under
from fedcomp.compiler.policy import Encryption
from fedcomp.core.errors import CryptoError, TypeMismatchError
from fedcomp.core.files import replacing
from fedcomp.crypto import tfhe


class _Half:
    """Owns a process for Concrete, which starts when it is needed."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._worker = tfhe.Worker()

    def cleanup(self) -> None:
        """Ends the process, and so frees its compiled code and keys. A later use starts another."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup()


class Server(_Half):
    """Computes on ciphertexts, and holds no secret key. Made by `create` or `load`."""

    def __init__(self, blueprint: Blueprint, evaluation_keys: bytes | None = None) -> None:
        super().__init__(blueprint)
        try:
            self._half = tfhe.ServerHalf.create(self._worker, blueprint.circuit)
            if evaluation_keys is not None:
                self._half.load_keys(evaluation_keys)
        except BaseException:
            self.cleanup()
            raise

    @classmethod
    def create(cls, computation: Any, policy: Encryption, *, max_clients: int) -> Self:
        blueprint = Blueprint(compile_under(policy, computation), max_clients)
        blueprint.refuse_hidden_finish(policy)
        return cls(blueprint)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Compiles the saved computation afresh: no native code is ever read from a file."""
        with open(path, "rb") as file:
            return cls(*archive.read(file, os.fspath(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a zip of the computation and any evaluation keys, but of no argument's value."""
        with replacing(path) as file:
            archive.write(file, self._blueprint, self._half.evaluation_keys())

    @functools.cached_property
    def client_specs(self) -> bytes:
        """What the key holder and the clients need to know of the circuit."""
        return archive.to_specs(self._blueprint)

    def load_keys(self, evaluation_keys: bytes) -> None:
        self._half.load_keys(as_bytes(evaluation_keys, "the evaluation keys"))

    def run(self, uploads: Iterable[bytes], /, **arguments: Any) -> bytes | list[bytes]:
        """Returns the encrypted result or, if nothing is summed, a list of one for each upload."""
        if isinstance(uploads, (bytes, bytearray)):
            raise TypeMismatchError("run takes a list of uploads, one for each client.")
        each, after = self._blueprint.server_inputs(
            self._blueprint.by_name(arguments, "The server")
        )
        evaluation = self._half.start(each)
        public = self._blueprint.public_digest(each, "hidden")
        for given in uploads:
            upload = as_bytes(given, "an upload")
            if not upload.startswith(public):
                raise CryptoError(
                    "An upload is damaged, or its client had other values than the server's for "
                    "the arguments that are not hidden."
                )
            evaluation.add(upload.removeprefix(public))
        self._blueprint.check_cohort(evaluation.count)
        if self._blueprint.circuit.is_summed:
            return evaluation.finish(after)
        return evaluation.finish_each()


@attrs.frozen
class Keys:
    """`secret` is for the clients, and must never reach the server. `evaluation` is for it."""

    secret: bytes = attrs.field(repr=False)
    evaluation: bytes = attrs.field(repr=False)


def generate_keys(client_specs: bytes) -> Keys:
    """Makes fresh keys, under parameters that are derived here and not taken from the server."""
    with tfhe.Worker() as worker:
        half = tfhe.KeyHolderHalf.generate(worker, archive.from_specs(client_specs).circuit)
    return Keys(half.secret, half.evaluation_keys)


class Client(_Half):
    """Encrypts and decrypts. Whoever opens results is a Client too."""

    def __init__(self, client_specs: bytes, secret: bytes) -> None:
        super().__init__(archive.from_specs(client_specs))
        secret = as_bytes(secret, "the secret key")
        self._half = tfhe.ClientHalf.from_secret(self._worker, self._blueprint.circuit, secret)

    def encrypt(self, /, **arguments: Any) -> bytes:
        """Takes this client's own values, and those of the server's that are not hidden."""
        given = self._blueprint.by_name(arguments, "Encrypting")
        inputs = self._blueprint.client_inputs(given)
        return self._blueprint.public_digest(inputs, "client") + self._half.encrypt(inputs)

    def decrypt(self, result: bytes, /, **arguments: Any) -> Any:
        """Takes any arguments that the computation reads after the result is opened."""
        result = as_bytes(result, "the result")
        count = tfhe.contributors_in(result)
        self._blueprint.check_cohort(count)
        given = self._blueprint.by_name(arguments, "Finishing the result")
        return self._blueprint.result(self._half.decrypt(result), count, given)
