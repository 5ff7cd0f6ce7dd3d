"""A site's worker: runs programs and reads files, in a process that it replaces when needed."""

from __future__ import annotations

import contextlib
import queue
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from fedcomp.core import link
from fedcomp.core.caching import BoundedCache
from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.sources import Notice
from fedcomp.core.types import Type
from fedcomp.core.values import Array, Leaf, check_leaves
from fedcomp.deployment.trust import plugins
from fedcomp.deployment.trust.code import Module
from fedcomp.deployment.workers.engine import CACHED_PLANS
from fedcomp.deployment.workers.process import Memory, Template, WorkerProcess
from fedcomp.local.program import Program
from fedcomp.plans.plan import Plan
from fedcomp.wire.documents import decode_leaf, encode_plan, encode_type, leaf_pieces


@attrs.frozen
class DataFile:
    """A file, or a database's table, that a site has registered. Only its workers read it."""

    path: str = attrs.field(repr=False)  # A URL may hold a password.
    site: str
    min_rows: int
    columns: tuple[str, ...] | None = None
    # The name and path of each other table that a run derives columns from.
    tables: tuple[tuple[str, str], ...] = attrs.field(default=(), repr=False)


class _Sequence(list[Any]):
    """Unlike a list, it can be weakly referenced."""


class Worker:
    """Use it inside `reserved()`. A leaf that the process has already is not sent again."""

    def __init__(self, template: Template, memory: Memory) -> None:
        self._template, self._memory = template, memory
        self._lock = threading.Lock()
        self._process: WorkerProcess | None = None
        self._modules: Mapping[str, Module] = {}
        self._failures: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._forget_everything()

    def _forget_everything(self) -> None:
        # These mirror what the process holds.
        self._plans: BoundedCache[Plan, dict[Program, int]] = BoundedCache(CACHED_PLANS)
        self._leaves: weakref.WeakValueDictionary[int, Leaf] = weakref.WeakValueDictionary()
        self._answers: dict[DataFile, dict[int, Leaf]] = {}

    @contextlib.contextmanager
    def reserved(self, modules: Mapping[str, Module] = {}) -> Iterator[None]:
        """Inside, the worker imports these very `modules`, whatever their files now hold."""
        while not self._lock.acquire(timeout=link.POLL_SECONDS):
            raise_if_cancelled()
        try:
            if self._process and not (modules == self._modules and self._process.is_running):
                self.stop()
            self._modules = modules
            yield
            if self._process:  # Of what it made, an idle worker holds only the data sets.
                answers = self._answers.values()
                self._leaves = weakref.WeakValueDictionary(p for a in answers for p in a.items())
                self._process.ask("keep_only", numbers=[*self._leaves])
        finally:
            self._lock.release()

    def start(self) -> WorkerProcess:
        """Does not wait until the process is ready."""
        if self._process is None:
            self._forget_everything()
            self._process = WorkerProcess(self._template, self._memory, self._modules)
        return self._process

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.stop()

    def check_graphs(self, plan: Plan) -> None:
        self._load(plan)
        self.start().ask("check_graphs", plan=plan.digest.hex())

    def check_function(self, name: str) -> None:
        self.start().ask("check_function", name=name)

    def run(self, plan: Plan, program: Program, inputs: Sequence[Leaf]) -> list[Leaf]:
        index, held = self._load(plan)[program], dict(self._leaves.items())
        number_of = {id(leaf): number for number, leaf in held.items()}
        data = {id(leaf) for answer in self._answers.values() for leaf in answer.values()}
        spent = [at for at in plan.spent_inputs.get(program, ()) if id(inputs[at]) not in data]
        result, buffers = self.start().ask(
            "run",
            [leaf_pieces(leaf) for leaf in inputs if id(leaf) not in number_of],
            plan=plan.digest.hex(),
            index=index,
            inputs=[number_of.get(id(leaf)) for leaf in inputs],
            keep=[*held],
            spent=spent,
        )
        for failure in result["failures"]:
            self._failures.put(failure)
        for number, leaf in zip(result["inputs"], inputs, strict=True):
            with contextlib.suppress(TypeError):  # A plain list is sent each time.
                self._leaves[number] = leaf
        for at in spent:
            self._leaves.pop(result["inputs"][at], None)
        made = iter(self._decode(result["made"], buffers).values())
        outputs = [next(made) if at is None else inputs[at] for at in result["same_as"]]
        check_leaves(program.output_types, outputs, f"The result of {program.name}")
        return outputs

    def take_failures(self) -> list[str]:
        """Those of Python functions that gave zeros, and so did not stop their call."""
        return [self._failures.get() for _ in range(self._failures.qsize())]

    def read(self, file: DataFile, spec: Type, view: str) -> tuple[list[Leaf], list[Notice]]:
        process = self.start()
        last = self._answers.pop(file, None)
        result, buffers = process.ask(
            "read", [encode_type(spec)], file=attrs.asdict(file), view=view, is_known=bool(last)
        )
        answer = self._decode(result["made"], buffers) if "made" in result else last or {}
        self._answers[file] = answer
        return [*answer.values()], _notices(result)

    def describe(self, file: DataFile, view: str) -> tuple[str, list[Notice]]:
        result, _ = self.start().ask("describe", file=attrs.asdict(file), view=view)
        return str(result["text"]), _notices(result)

    def fingerprint(self, file: DataFile) -> bytes:
        result, _ = self.start().ask("fingerprint", file=attrs.asdict(file))
        return bytes.fromhex(result["digest"])

    def _load(self, plan: Plan) -> dict[Program, int]:
        process = self.start()
        if (indices := self._plans.get(plan)) is None:
            protocols = plugins.import_names(plan)
            process.ask(
                "load_plan", [encode_plan(plan)], plan=plan.digest.hex(), protocols=protocols
            )
            indices = self._plans.put(plan, {each: at for at, each in enumerate(plan.programs)})
        return indices

    def _decode(self, numbers: Sequence[int], buffers: Sequence[Array]) -> dict[int, Leaf]:
        decoded = (decode_leaf(buffer.data) for buffer in buffers)
        leaves = (_Sequence(leaf) if isinstance(leaf, list) else leaf for leaf in decoded)
        by_number = dict(zip(numbers, leaves, strict=True))
        self._leaves.update(by_number)
        return by_number


def _notices(result: Mapping[str, Any]) -> list[Notice]:
    return [Notice(**notice) for notice in result["notices"]]
