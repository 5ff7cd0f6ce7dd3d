"""What a worker does: reads the site's files, and runs the programs of plans."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import resource
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import attrs
import numpy as np

from fedcomp.core import errors, link
from fedcomp.core.caching import BoundedCache
from fedcomp.core.sources import DataSource
from fedcomp.core.values import Array, Leaf
from fedcomp.deployment.reasons import place_of, reason_for
from fedcomp.deployment.trust import code
from fedcomp.deployment.trust.plugins import load_protocols
from fedcomp.deployment.workers.process import read_array
from fedcomp.executors.context import keep_calls_local
from fedcomp.local.failures import collecting_failures
from fedcomp.local.program import Program
from fedcomp.local.python import PythonProgram
from fedcomp.local.tensorflow import check_operations
from fedcomp.wire.documents import decode_leaf, decode_plan, decode_type, leaf_pieces

CACHED_PLANS = 8
_Reply: TypeAlias = tuple[Any, list[link.Blob]]


def serve(channel: socket.socket) -> NoReturn:
    """Answers each request with the Engine's method that it names."""
    channel.setblocking(True)
    engine = Engine()
    while True:
        try:
            (command, arguments), blobs = link.receive(channel, read_array)
        except MemoryError as error:  # The rest of the request is unread, so this worker is spent.
            link.send(channel, _failure(error))
            raise EOFError from None
        try:
            result, made = getattr(engine, command)(blobs, **arguments)
            header = {"result": result}
        except (Exception, SystemExit) as error:
            header, made = _failure(error), []
        sys.stdout.flush()
        link.send(channel, header, made)
        del blobs, made


def _failure(error: BaseException) -> dict[str, str]:
    # TensorFlow reports a failed allocation under a name of its own.
    if isinstance(error, MemoryError) or "ResourceExhaustedError" in str(error):
        return {"error": "MemoryError", "message": ""}
    kinds = (kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return {"error": next(kinds, "ExecutionError"), "message": reason_for(error)}


class Engine:
    """Keeps the leaves that it is sent or makes, by number, so that none crosses twice."""

    def __init__(self) -> None:
        self._leaves: dict[int, Leaf] = {}
        self._numbers = itertools.count()
        self._plans: BoundedCache[str, Sequence[Program]] = BoundedCache(CACHED_PLANS)
        self._sources: dict[str, DataSource] = {}
        self._answers: dict[str, list[Leaf]] = {}
        self._program: Any = None

    def start(
        self,
        _: list[Array],
        max_memory: int,
        environment: dict[str, str],
        folder: str,
        path: list[str],
        modules: dict[str, list[Any]],
    ) -> _Reply:
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        sys.path[:] = path
        np.random.seed()  # Every fork would otherwise draw the same numbers.
        code.import_from({name: code.Module(*parts) for name, parts in modules.items()})
        keep_calls_local()
        _limit_memory(max_memory)
        return None, []

    def keep_only(self, _: list[Array], numbers: list[int]) -> _Reply:
        self._leaves = {number: self._leaves[number] for number in numbers}
        return None, []

    def load_plan(self, blobs: list[Array], plan: str, protocols: list[str]) -> _Reply:
        load_protocols(protocols)  # A plan that names one cannot be read without it.
        self._plans.put(plan, decode_plan(blobs[0].data).programs)
        return None, []

    def check_graphs(self, _: list[Array], plan: str) -> _Reply:
        for program in self._plans.get(plan) or ():
            check_operations(program)
        return None, []

    def check_function(self, _: list[Array], name: str) -> _Reply:
        if not callable(PythonProgram.find(name)):
            raise errors.InvalidValueError(f"{name} is in python_functions, and is no function.")
        return None, []

    def run(
        self,
        blobs: list[Array],
        plan: str,
        index: int,
        inputs: list[int | None],
        keep: list[int],
        spent: list[int],
    ) -> _Reply:
        """An input is the number of a leaf that is here, or else None and the next blob.

        The inputs at the positions in `spent` are freed before the site takes in the result.
        """
        self.keep_only([], keep)
        sent = iter(blobs)
        numbers = [self._keep(decode_leaf(next(sent).data)) if n is None else n for n in inputs]
        program = (self._plans.get(plan) or ())[index]
        with collecting_failures() as failures:
            outputs = program.run([self._leaves[number] for number in numbers])
        # A check of bounds gives back its input, which the site has.
        position = {id(self._leaves[number]): at for at, number in enumerate(numbers)}
        same_as = [position.get(id(leaf)) for leaf in outputs]
        new = [leaf for leaf, at in zip(outputs, same_as, strict=True) if at is None]
        blobs.clear()
        self.keep_only([], [*self._leaves.keys() - {numbers[at] for at in spent}])
        result = {"inputs": numbers, "same_as": same_as, "made": [*map(self._keep, new)]}
        return {**result, "failures": failures}, [*map(leaf_pieces, new)]

    def read(self, blobs: list[Array], file: dict[str, Any], view: str, is_known: bool) -> _Reply:
        """Gives no leaves if the site has them already, from the last reading of this file."""
        source, last = self._source(file), self._answers.pop(file["path"], None)
        leaves = self._answers[file["path"]] = source.read(decode_type(blobs[0].data), view)
        notices = [attrs.asdict(notice) for notice in source.take_warnings()]
        if is_known and last is not None and [*map(id, last)] == [*map(id, leaves)]:
            return {"notices": notices}, []
        return {"notices": notices, "made": [*map(self._keep, leaves)]}, [*map(leaf_pieces, leaves)]

    def describe(self, _: list[Array], file: dict[str, Any], view: str) -> _Reply:
        source = self._source(file)
        text = source.describe(view)
        return {"text": text, "notices": [*map(attrs.asdict, source.take_warnings())]}, []

    def fingerprint(self, _: list[Array], file: dict[str, Any]) -> _Reply:
        return {"digest": self._source(file).fingerprint().hex()}, []

    def begin_program(
        self, _: list[Array], entry: str, file: dict[str, Any], arguments: dict[str, Any]
    ) -> _Reply:
        module, name = entry.split(":")
        begin = getattr(importlib.import_module(module), name)
        self._program = begin(self._source(file), **arguments)
        return None, []

    def step_program(self, blobs: list[Array]) -> _Reply:
        """Gives the next share's words or the final bytes. The blob is the last total, if any."""
        try:
            made = self._program.step(blobs[0].view(np.int64) if blobs else None)
        except (errors.FedcompError, MemoryError, OSError):
            raise
        except Exception as error:  # Its text could quote a total, and is about to be logged.
            raise errors.ExecutionError(f"The run failed with {place_of(error)}.") from None
        result = {"notices": [*map(attrs.asdict, self._program.take_warnings())]}
        if isinstance(made, bytes):
            return result, [made]
        share = {"digest": made.digest.hex(), "finished": [*made.finished]}
        return {**result, **share}, [np.ascontiguousarray(made.words, np.int64).view(np.uint8).data]

    def _keep(self, leaf: Leaf) -> int:
        self._leaves[number := next(self._numbers)] = leaf
        return number

    def _source(self, file: dict[str, Any]) -> DataSource:
        from fedcomp.tables import open_source

        if (path := file["path"]) not in self._sources:
            self._sources[path] = open_source(
                {"main": path, **dict(file["tables"])},
                main="main",
                site=file["site"],
                min_rows=file["min_rows"],
                columns=file["columns"],
            )
        return self._sources[path]


def _limit_memory(allowed: int) -> None:
    """Limits writable memory, not addresses: threads and GPUs reserve many that they never use."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold data.
    with contextlib.suppress(OSError):  # Only Linux has these files, and enforces the limit.
        pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit, hard = allowed + pages * resource.getpagesize(), resource.RLIM_INFINITY
        if (current := resource.getrlimit(resource.RLIMIT_DATA)[0]) != hard:
            limit = min(limit, current)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        # If the machine runs out first, the kernel should end this process and not the site.
        Path("/proc/self/oom_score_adj").write_text("1000")
