"""The runs that are open at a site, and the steps that come between their calls."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NoReturn, TypeAlias

import attrs

from fedcomp.core.errors import FormatError, PrivacyError
from fedcomp.core.sources import Notice
from fedcomp.deployment.messages import Refusal, RefusedError, RunReply, RunStep, refusing_as
from fedcomp.deployment.runs.repeats import OPEN_RUNS
from fedcomp.deployment.runs.site_run import Admitted, SiteRun
from fedcomp.deployment.trust.audit import AuditLog
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.deployment.workers.site_workers import SiteWorkers
from fedcomp.deployment.workers.worker import DataFile
from fedcomp.protocols.interface import protocols_of

# Takes the server's request, the digest of any approval that it prefers, and what it attaches.
Admit: TypeAlias = Callable[[Kit, SitePolicy, bytes, str, Sequence[bytes]], Admitted]


def admit_nothing(*_: object) -> NoReturn:
    raise PrivacyError("This site takes part in no runs.")


class SiteRuns:
    def __init__(
        self,
        kit: Kit,
        policy: SitePolicy,
        admit: Admit,
        files: Mapping[str, DataFile],
        workers: SiteWorkers,
        audit: AuditLog,
        say: Callable[[str], None],
    ) -> None:
        self._kit, self._policy, self._admit, self._files = kit, policy, admit, files
        self._workers, self._audit, self._say = workers, audit, say
        self._runs: dict[str, SiteRun] = {}
        self._warnings = collections.deque[tuple[str, Notice]]()
        self._lock = threading.Lock()

    def find(self, name: str) -> SiteRun:
        if (run := self._runs.get(name)) is None:
            raise RefusedError("No such run is under way here.", Refusal.RUN_UNKNOWN)
        return run

    def take_step(self, step: RunStep, number: int) -> RunReply:
        """Blocks."""
        match step.step, step.parts:
            case RunStep.OFFER, (name,):
                self._file(name.decode(errors="replace"))
                return RunReply()
            case RunStep.HELLO, (request, preferred, *attached):
                return self._hello(step.run, request, preferred.hex(), attached)
            case RunStep.START, parts:
                reply = (run := self.find(step.run)).start(parts)
                what = f"{run.admitted.kind} {run.admitted.digest[:12]}"
                self._say(f"Run {step.run[:8]} of the {what} begins.")
                return reply
            case RunStep.PUBLISH, signatures:
                reply = (run := self.find(step.run)).publish(signatures)
                if not run.released:
                    self.end(step.run)
                self._say(f"Run {step.run[:8]}: released the results, which all its sites signed.")
                return reply
            case RunStep.FETCH, ():
                return self.find(step.run).fetch(number)
        raise FormatError("A run has no such step.")

    def take_warnings(self) -> list[tuple[str, Notice]]:
        """Each with the name of its data set."""
        return [self._warnings.popleft() for _ in range(len(self._warnings))]

    def end(self, name: str) -> None:
        with self._lock:
            run = self._runs.pop(name, None)
        if run:
            run.stop()

    def keep_only(self, names: Collection[str]) -> None:
        for name in {*self._runs} - {*names}:
            self.end(name)

    def _file(self, name: str) -> DataFile:
        if name not in self._files:
            raise RefusedError(f"This site has no table named {name[:80]!r}.", Refusal.NO_SUCH_DATA)
        return self._files[name]

    def _hello(
        self, name: str, request: bytes, preferred: str, attached: Sequence[bytes]
    ) -> RunReply:
        admitted = self._admit(self._kit, self._policy, request, preferred, attached)
        with refusing_as(Refusal.AGAINST_POLICY):
            _check_masks_every_upload(admitted)
        others = tuple((table, self._file(table).path) for table in admitted.tables)
        file = attrs.evolve(self._file(admitted.data_name), tables=others)
        worker = self._workers.for_run(file, admitted.entry, admitted.imports)

        def warn(notice: Notice) -> None:
            self._warnings.append((admitted.data_name, notice))

        run = SiteRun(name, self._kit, self._audit, admitted, worker, warn)
        with self._lock:
            is_new = self._runs.setdefault(name, run) is run
            oldest = list(self._runs)[:-OPEN_RUNS]
        if not is_new:
            run.stop()
            raise PrivacyError("A run with this id has begun already.")
        for each in oldest:
            self.end(each)
        return run.hello(request, requires_approval=self._policy.needs_approval)


def _check_masks_every_upload(admitted: Admitted) -> None:
    for protocol in protocols_of(admitted.summing(1)[1]):
        if not protocol.can_mask:
            raise PrivacyError(f"A run needs masks on every upload, and {protocol.title} has none.")
