"""Which of a site's workers does what.

Two are kept between calls, each with the files that it has parsed: one for plans that call Python
functions, which may keep state and take long, and one for all other plans. TensorFlow has
operations that return memory which they never filled, so graphs get a new worker in every round.
Each run has a worker of its own.
"""

from __future__ import annotations

import contextlib
import contextvars
import queue
from collections.abc import Iterator, Mapping, Sequence

import attrs

from fedcomp.core.sources import DataSource, Notice
from fedcomp.core.types import Type
from fedcomp.core.values import Leaf
from fedcomp.deployment.trust.code import Module
from fedcomp.deployment.workers.process import FOR_GRAPHS, PLAIN, Memory
from fedcomp.deployment.workers.run_worker import RunWorker
from fedcomp.deployment.workers.worker import DataFile, Worker
from fedcomp.local.composite import Lookup, Routine
from fedcomp.local.program import Program
from fedcomp.local.python import PythonProgram
from fedcomp.local.tensorflow import GraphProgram
from fedcomp.plans.plan import Plan


@attrs.frozen(eq=False)
class _Round:
    plan: Plan
    kept: Worker
    for_graphs: Worker


_round: contextvars.ContextVar[_Round | None] = contextvars.ContextVar("round", default=None)


def has_graphs(programs: Iterator[Program] | Sequence[Program]) -> bool:
    return any(isinstance(program, GraphProgram) for program in programs)


def has_python(programs: Iterator[Program] | Sequence[Program]) -> bool:
    return any(isinstance(program, PythonProgram) for program in programs)


class SiteWorkers:
    def __init__(self, max_memory: int) -> None:
        self._memory = Memory(max_memory)
        self.plain, self.for_python = Worker(PLAIN, self._memory), Worker(PLAIN, self._memory)

    @contextlib.contextmanager
    def round_of(self, plan: Plan, modules: Mapping[str, Module]) -> Iterator[None]:
        """Inside, this thread's `run`, and its reading of sources, serve `plan`."""
        kept = self.for_python if has_python(plan.programs) else self.plain
        for_graphs = Worker(FOR_GRAPHS, self._memory)
        token = _round.set(_Round(plan, kept, for_graphs))
        try:
            with kept.reserved(modules):
                yield
        finally:
            _round.reset(token)
            for_graphs.stop()

    def check_graphs(self, plan: Plan) -> None:
        """Parsing a graph takes TensorFlow, which never runs beside the site's keys."""
        worker = Worker(FOR_GRAPHS, self._memory)
        try:
            worker.check_graphs(plan)
        finally:
            worker.stop()

    def source(self, file: DataFile) -> DataSource:
        return _FileInWorker(file, self.plain)

    def for_run(self, file: DataFile, entry: str, imports: Sequence[str]) -> RunWorker:
        return RunWorker(file, entry, imports, self._memory)

    def close(self) -> None:
        self.plain.stop()
        self.for_python.stop()


def run(program: Program, inputs: Sequence[Leaf]) -> list[Leaf]:
    current = _round.get()
    assert current is not None
    if not has_graphs(program.walk()):
        return current.kept.run(current.plan, program, inputs)
    if not has_python(program.walk()):
        return current.for_graphs.run(current.plan, program, inputs)
    # A graph must not share a process with a Python function, so only the loop around them is here.
    if isinstance(program, Routine):
        calls = tuple((_InWorker(part), operands) for part, operands in program.calls)
        return attrs.evolve(program, calls=calls).run(inputs)
    [body] = program.parts()
    if isinstance(program, Lookup):
        return attrs.evolve(program, select=_InWorker(body)).run(inputs)
    return attrs.evolve(program, body=_InWorker(body)).run(inputs)  # type: ignore[misc]


@attrs.frozen(eq=False, slots=False)
class _InWorker(Program):
    program: Program

    def __attrs_post_init__(self) -> None:
        self._declare(self.program.name, self.program.input_types, self.program.output_types)

    def run(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        return run(self.program, inputs)


@attrs.frozen(eq=False)
class _FileInWorker(DataSource):
    file: DataFile
    outside_rounds: Worker
    _notices: queue.SimpleQueue[Notice] = attrs.field(factory=queue.SimpleQueue, init=False)

    @contextlib.contextmanager
    def _worker(self) -> Iterator[Worker]:
        if current := _round.get():
            yield current.kept
        else:
            with self.outside_rounds.reserved():
                yield self.outside_rounds

    def read(self, spec: Type, view: str) -> list[Leaf]:
        with self._worker() as worker:
            leaves, notices = worker.read(self.file, spec, view)
        for notice in notices:
            self._notices.put(notice)
        return leaves

    def describe(self, view: str) -> str:
        with self._worker() as worker:
            text, notices = worker.describe(self.file, view)
        for notice in notices:
            self._notices.put(notice)
        return text

    def fingerprint(self) -> bytes:
        with self._worker() as worker:
            return worker.fingerprint(self.file)

    def take_warnings(self) -> list[Notice]:
        return [self._notices.get() for _ in range(self._notices.qsize())]
