"""One run, at one site. Its methods block, and are called one at a time."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
import numpy as np

from fedcomp.core.errors import CohortError, ExecutionError, PrivacyError
from fedcomp.core.sources import Notice
from fedcomp.core.structural import digest_of
from fedcomp.core.types import TensorType
from fedcomp.core.values import Array
from fedcomp.crypto import tags
from fedcomp.deployment.messages import RunReply
from fedcomp.deployment.runs import handshake
from fedcomp.deployment.runs.handshake import Hello, Terms
from fedcomp.deployment.runs.signatures import Statement
from fedcomp.deployment.trust.audit import AuditLog
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.workers.run_worker import RunWorker, Share
from fedcomp.plans.frame import CallInfo
from fedcomp.plans.party import Party, Store
from fedcomp.plans.plan import Plan
from fedcomp.plans.roles import Role

# The name by which a run's calls read a site's share. They can read nothing else.
SHARE = "share"


class Admitted(Protocol):
    """A program that this site is willing to run. `data` is the digest of its data set."""

    @property
    def kind(self) -> str:
        """What it is called: "study" or "job"."""

    @property
    def digest(self) -> str: ...

    @property
    def alternatives(self) -> Sequence[str]:
        """The digests of all that the site has approved and that would meet the request."""

    @property
    def sites(self) -> tuple[str, ...]: ...

    @property
    def data_name(self) -> str: ...

    @property
    def tables(self) -> Sequence[str]:
        """The site's other data sets that it reads."""

    @property
    def entry(self) -> str:
        """The function that begins the program in a worker, as RunWorker describes it."""

    @property
    def imports(self) -> Sequence[str]:
        """Modules of fedcomp that the worker may need. They are imported once, for all runs."""

    def files_of(self, results: bytes) -> Sequence[Path]:
        """Those that the program wrote, and that may leave once these results have."""

    def commit_to(self, data: bytes) -> bytes:
        """Says nothing of the data, but changes when they do."""

    def check_in_force(self, data: bytes) -> None:
        """Raises if the approval has expired or was revoked, or is for other data."""

    def start(self, commitments: Mapping[str, bytes], seed: bytes) -> Mapping[str, Any]:
        """Returns the entry's keyword arguments. The sites share `seed`, and nobody else has it."""

    def pin(self, commitments: Mapping[str, bytes]) -> None:
        """Comes when the first total shows that every site has started, and before it is used."""

    def summing(self, words: int) -> tuple[int, Plan]:
        """The padded length of so many words, and the plan that adds up such vectors."""


class SiteRun:
    """Each method takes what the step before it left, so none can be repeated or skipped."""

    def __init__(
        self,
        name: str,
        kit: Kit,
        audit: AuditLog,
        admitted: Admitted,
        worker: RunWorker,
        warn: Callable[[Notice], None],
    ) -> None:
        self.name, self.admitted = name, admitted
        self._kit, self._audit, self._worker, self._warn = kit, audit, worker, warn
        self._identity, self._store = kit.identity.for_one_run(), Store()
        self._roster, self._secret, self._sums = kit.roster.members, b"", 0
        self._request, self._commitments = "", dict[str, bytes]()
        self._hello: Hello | None = None
        self._share: Share | None = None
        self._summing: tuple[int, int] | None = None  # The share's words, and its padded length.
        self._results: bytes | None = None
        self.released: Sequence[Path] = ()

    def hello(self, request: bytes, *, requires_approval: bool) -> RunReply:
        self._request, data = request.decode(), self._worker.fingerprint()
        self.admitted.check_in_force(data)
        digests = bytes.fromhex(self.admitted.digest), hashlib.sha256(request).digest()
        # Its first half is for the main table alone, so studies of different tables can compare it.
        of_main, of_all = map(self.admitted.commit_to, (data[:32], data))
        terms = Terms(*digests, of_main[:16] + of_all[16:], requires_approval)
        self._hello = Hello.of(self._identity, self._roster, self.name, terms)
        return RunReply((self._hello.to_bytes(), *map(bytes.fromhex, self.admitted.alternatives)))

    def check_in_force(self) -> None:
        """Comes before anything leaves, since the data may have changed while they were read."""
        self.admitted.check_in_force(self._worker.fingerprint())

    def start(self, parts: Sequence[bytes]) -> RunReply:
        """`parts` are every site's Hello, and then each key holder's box and grant."""
        mine, self._hello = self._hello, None
        if mine is None:
            raise ExecutionError("This run has started already.")
        admitted, count = self.admitted, max(0, len(parts) - 2 * len(self._roster.keyholders))
        hellos = tuple(map(Hello.parse, parts[:count]))
        self._roster = handshake.roster_of_run(self._roster, self.name, hellos)
        handshake.check_hellos(mine, hellos, admitted.sites)
        self._secret = handshake.receive_secret(
            self._identity, self._roster, self.name, parts[:count], parts[count:]
        )
        self.check_in_force()
        self._commitments = {hello.site: hello.terms.commitment for hello in hellos}
        arguments = admitted.start(self._commitments, self._key("seed"))
        self._audit.append(
            "study",
            **({} if admitted.kind == "study" else {"kind": admitted.kind}),
            run=self.name,
            study=admitted.digest,
            is_approved=mine.terms.requires_approval,
            sites=admitted.sites,
            data=admitted.data_name,
        )
        self._worker.begin(arguments)
        return self._advance(None)

    def party(self, lasting: Party) -> Party:
        """No call outside the run can name what is in its store."""
        keys = {"known_identity": self._identity, "known_roster": self._roster}
        return attrs.evolve(lasting, store=self._store, **keys)  # type: ignore[arg-type]

    def begin_call(self, call: CallInfo) -> CallInfo:
        """Raises unless the call adds up the next share. Returns it, bound to the run's context."""
        share, self._share = self._share, None
        if share is None:
            raise PrivacyError("The run has no share to add up now.")
        length, plan = self.admitted.summing(len(share.words) + tags.TAG_WORDS)
        _check_plan(call.plan, plan.views[Role.CLIENT])
        _check_invited(call.invited, self.admitted.sites)
        self._sums += 1
        vector = tags.tagged(self._key("tag", self._sums), self._kit.name, share.words, length)
        self._store.write(SHARE, TensorType(np.int64, [length]), [vector])
        self._summing = len(share.words), length
        # Key holders release nothing unless the sites' contexts agree. The server sees their
        # digest, so without the secret it could test guesses of the batch.
        context = self._key("context", self.name, self._sums, share.digest)
        return attrs.evolve(call, salt=digest_of((call.salt, context)))

    def end_call(self, call: CallInfo) -> RunReply:
        """Checks the total that the call opened, and works out what comes next."""
        assert self._summing is not None
        (words, length), self._summing = self._summing, None
        [total] = self._store.read(call.result_name(0), TensorType(np.int64, [length]))
        assert isinstance(total, np.ndarray)
        self._store.release(SHARE)
        self._store.release(call.id)
        tags.check_total(self._key("tag", self._sums), self.admitted.sites, total)
        if self._sums == 1:
            self.admitted.pin(self._commitments)
        return self._advance(total[:words])

    def publish(self, signatures: Sequence[bytes]) -> RunReply:
        """`signatures` are in the order of the sites' names."""
        results, self._results = self._results, None
        if results is None:
            raise PrivacyError("The run has no results to release now.")
        statement = self._statement()
        statement.check(
            results, dict(zip(statement.sites, signatures, strict=False)), self._kit.roster
        )
        self.check_in_force()
        digest = hashlib.sha256(results).hexdigest()
        self._audit.append("published", run=self.name, clear_bytes=len(results), results=digest)
        self.released = self.admitted.files_of(results)
        return RunReply((results, bytes.fromhex(statement.salt)))

    def fetch(self, index: int) -> RunReply:
        if not 0 <= index < len(self.released):
            raise PrivacyError("The run has no such file to release now.")
        self.check_in_force()
        content = (path := self.released[index]).read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        self._audit.append(
            "published", run=self.name, clear_bytes=len(content), results=digest, file=path.name
        )
        return RunReply((content,))

    def stop(self) -> None:
        self._worker.stop()

    def _advance(self, total: Array | None) -> RunReply:
        made, notices = self._worker.step(total)
        for notice in notices:
            self._warn(notice)
        if isinstance(made, Share):
            self._share = made
            length, _ = self.admitted.summing(len(made.words) + tags.TAG_WORDS)
            return RunReply(length=length, finished=made.finished)
        self._results = made
        self._audit.append("signed", run=self.name)
        return RunReply(signature=self._identity.signing_key.sign(self._statement().on(made)))

    def _statement(self) -> Statement:
        salt, roster = self._key("salt").hex(), self._kit.roster.fingerprint
        return Statement(
            self.name, salt, roster, self.admitted.digest, self._request, self.admitted.sites
        )

    def _key(self, *purpose: object) -> bytes:
        return tags.derive_key(self._secret, *purpose)


def _check_plan(given: Plan, own: Plan) -> None:
    if given.digest != own.digest:
        raise PrivacyError("The server's plan is not the one sum that a run makes.")


def _check_invited(invited: int, sites: Sequence[str]) -> None:
    if invited != len(sites):
        raise CohortError(f"The call asks {invited} sites, and the run has {len(sites)}.")
