"""The executor at the bottom: one party, doing its actions one by one."""

from __future__ import annotations

import threading
from typing import Any

import attrs

from fedcomp.compiler.plan import Action, Phase, Placeholder, Plan, Ref, Role
from fedcomp.core.caching import BoundedCache
from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import CryptoError, ExecutionError, FedcompError, TypeMismatchError
from fedcomp.core.structural import digest_of
from fedcomp.core.types import Type
from fedcomp.core.values import check_leaves
from fedcomp.executors.commands import Frame, command_for
from fedcomp.executors.party import Party
from fedcomp.executors.protocol import (
    Executor,
    Opaque,
    PartialSum,
    Payload,
    PerClient,
    Reply,
    Request,
    Rows,
    Uploads,
    input_id,
)

# A server that vanishes never releases its calls, so the oldest are forgotten.
_OPEN_CALLS = 64


@attrs.define(eq=False)
class _Call:
    plan: Plan
    values: dict[str, Any] = attrs.field(factory=dict)
    done: tuple[int, int] = (-1, 0)
    answers: dict[int, tuple[bytes, Reply]] = attrs.field(factory=dict)
    lock: threading.Lock = attrs.field(factory=threading.Lock)


class EagerExecutor(Executor):
    """Blocks whoever awaits it; wrap it in a ThreadedExecutor to keep an event loop free."""

    def __init__(self, party: Party) -> None:
        self.party = party
        self._calls: BoundedCache[str, _Call] = BoundedCache(_OPEN_CALLS)

    async def execute(self, request: Request) -> Reply:
        return self.execute_now(request)

    async def release(self, name: str) -> None:
        self._calls.pop(name)
        self.party.store.release(name)

    def execute_now(self, request: Request) -> Reply:
        role, plan, when = self.party.role, request.call.plan, (request.round, request.phase)
        if request.phase.role is not role or when not in plan.turns[role]:
            raise ExecutionError(f"{self.party.name} has nothing to do in this part of the plan.")
        is_first = when == plan.turns[role][0]
        call = self._calls.get(request.call.id)
        if call is None and is_first:
            call = self._calls.put(request.call.id, _Call(plan))
        if call is None or call.plan != plan:
            raise ExecutionError(f"{self.party.name} does not know this call. Was it restarted?")
        with call.lock:
            if role is Role.KEYHOLDER:
                return self._answer_once(call, request)
            if when <= call.done and request.phase is not Phase.FOLD:
                raise ExecutionError(f"{self.party.name} was asked for the same round twice.")
            call.done = when
            reply = perform(self.party, request, call.values)
        if role is Role.CLIENT and when == plan.turns[role][-1]:
            self._calls.pop(request.call.id)
        return reply

    def _answer_once(self, call: _Call, request: Request) -> Reply:
        """Each aggregate is opened once: a retry gets the same answer, and a change gets none."""
        asked = digest_of((request.clients, tuple(sorted(request.values.items()))))
        if request.round not in call.answers:
            call.answers[request.round] = (asked, perform(self.party, request, call.values))
        first, reply = call.answers[request.round]
        if asked != first:
            raise CryptoError("This aggregate was opened already, with other contents.")
        return reply


def perform(party: Party, request: Request, values: dict[str, Any]) -> Reply:
    """Does one phase. `values` are what the party holds in this call, and are updated."""
    frame, sent = Frame(party, request), dict[str, Payload]()
    plan = request.call.plan
    for action in plan.rounds[request.round].phases[request.phase]:
        raise_if_cancelled()
        try:
            if action.command == "send":
                sent[action.results[0]] = _resolve(action.args[0], values, request)
            elif action.command == "receive":
                values[action.results[0]] = _received(action, request)
            else:
                results = command_for(action.command, party.role)(
                    frame,
                    action.target,
                    *[_resolve(operand, values, request) for operand in action.args],
                    **{key: _resolve(value, values, request) for key, value in action.kwargs},
                )
                values.update(zip(action.results, results, strict=True))
        except FedcompError as error:
            error.at = error.at or action.at
            raise
        for name in plan.last_uses.get(id(action), ()):
            values.pop(name, None)
    return Reply(sent, frame.results)


def _resolve(operand: Any, values: dict[str, Any], request: Request) -> Any:
    try:
        if isinstance(operand, Ref):
            return values[operand.id]
        if isinstance(operand, Placeholder):
            return request.values[input_id(operand.index)]
    except KeyError:
        raise ExecutionError(f"The plan uses {operand}, which this party does not have.") from None
    return operand


def _received(action: Action, request: Request) -> Payload:
    kind, payload = action.target, request.values.get(action.results[0])
    if payload is None:
        raise ExecutionError(f"A message lacks its {kind}.")
    count, samples = len(request.clients), [payload]
    if isinstance(payload, Rows):
        count, samples = len(payload.array), [payload.array[0, ...]]
    elif isinstance(payload, Uploads):
        count, samples = len(payload.each), list(payload.each)
    elif isinstance(payload, PartialSum) and request.phase is Phase.FOLD:
        count, samples = payload.count, []  # The aggregator checks the total.
    for sample in samples:
        _check_kind(kind, sample)
    if count != len(request.clients):
        raise ExecutionError("A group sent values for another number of clients than it has.")
    return payload


def _check_kind(kind: Type | str, payload: Payload) -> None:
    if isinstance(kind, Type):
        check_leaves([kind], [payload], "A received value")
    elif not (isinstance(payload, Opaque) and payload.kind == kind) and not (
        isinstance(payload, PerClient) and kind == "sealed"
    ):
        raise TypeMismatchError(f"A message has something else in place of its {kind}.")
