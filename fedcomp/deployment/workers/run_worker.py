"""The worker of one run. It holds the run's totals, and they end with it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.core import link
from fedcomp.core.sources import Notice
from fedcomp.core.values import Array
from fedcomp.deployment.workers.process import Memory, Template, WorkerProcess
from fedcomp.deployment.workers.worker import DataFile


@attrs.frozen(eq=False, repr=False)
class Share:
    """A site's part of the next total. `digest` is of what it answers, at every site alike."""

    words: Array
    digest: bytes
    finished: tuple[str, ...]


@functools.cache
def _template_for(entry: str) -> Template:
    return Template(for_graphs=False)


class RunWorker:
    """`entry` names a function as "module:name", which takes the data and begins a program.

    A program's `step(total)` returns an object with a Share's fields, or else the final bytes. Its
    `take_warnings()` returns Notices for the site's operator.
    """

    def __init__(self, file: DataFile, entry: str, imports: Sequence[str], memory: Memory) -> None:
        self._file, self._entry = attrs.asdict(file), entry
        imports = [entry.partition(":")[0], *imports]
        self._process = WorkerProcess(_template_for(entry), memory, {}, imports)

    def fingerprint(self) -> bytes:
        return bytes.fromhex(self._process.ask("fingerprint", file=self._file)[0]["digest"])

    def begin(self, arguments: Mapping[str, Any]) -> None:
        self._process.ask("begin_program", entry=self._entry, file=self._file, arguments=arguments)

    def step(self, total: Array | None) -> tuple[Share | bytes, list[Notice]]:
        given: list[link.Blob] = [] if total is None else [total.view(np.uint8).data]
        result, [made] = self._process.ask("step_program", given)
        notices = [Notice(**notice) for notice in result["notices"]]
        if "digest" not in result:
            return made.tobytes(), notices
        digest, finished = bytes.fromhex(result["digest"]), tuple(result["finished"])
        return Share(made.view(np.int64), digest, finished), notices

    def stop(self) -> None:
        self._process.stop()
