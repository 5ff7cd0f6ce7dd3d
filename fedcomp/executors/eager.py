"""The executor at the bottom: one party, doing its actions one by one."""

from __future__ import annotations

import threading
from typing import Any, cast

import attrs

from fedcomp.core.caching import BoundedCache
from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import CryptoError, ExecutionError, FedcompError
from fedcomp.core.structural import digest_of
from fedcomp.executors.interface import Executor, Reply, Request
from fedcomp.plans import basic
from fedcomp.plans.command import Effect
from fedcomp.plans.frame import Frame
from fedcomp.plans.party import Party
from fedcomp.plans.payloads import Payload, input_id
from fedcomp.plans.plan import Placeholder, Plan, Ref
from fedcomp.plans.roles import Phase, Role
from fedcomp.plans.told import note_what_was_told

# A server that vanishes never releases its calls, so the oldest are forgotten.
_OPEN_CALLS = 64


@attrs.define(eq=False)
class _Call:
    plan: Plan
    values: dict[str, Any] = attrs.field(factory=dict)
    notes: dict[str, Any] = attrs.field(factory=dict)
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
            reply = perform(self.party, request, call.values, call.notes)
        if role is Role.CLIENT and when == plan.turns[role][-1]:
            self._calls.pop(request.call.id)
        return reply

    def _answer_once(self, call: _Call, request: Request) -> Reply:
        """Each aggregate is opened once: a retry gets the same answer, and a change gets none."""
        asked = digest_of((request.clients, tuple(sorted(request.values.items()))))
        if request.round not in call.answers:
            call.answers[request.round] = (
                asked,
                perform(self.party, request, call.values, call.notes),
            )
        first, reply = call.answers[request.round]
        if asked != first:
            raise CryptoError("This aggregate was opened already, with other contents.")
        return reply


def perform(party: Party, request: Request, values: dict[str, Any], notes: dict[str, Any]) -> Reply:
    """Does one phase. `values` and `notes` are what the party holds in this call."""
    call, sent, results = request.call, dict[str, Payload](), dict[int, Payload]()
    plan = call.plan
    actions = plan.rounds[request.round].phases[request.phase]
    frame = Frame(
        party, call, request.round, actions[0], request.clients, request.values, results, notes
    )
    if party.role is Role.CLIENT:
        note_what_was_told(frame)
    for action in actions:
        raise_if_cancelled()
        frame.action = action
        try:
            if party.role is Role.KEYHOLDER and Effect.OPENS in action.command.effects:
                frame.check_contributors(len(request.clients))
            operands = [_resolve(operand, values, request) for operand in action.args]
            made = action.command.code(frame, action.target, *operands)
            (sent if action.command is basic.send else values).update(
                zip(action.results, made, strict=True)
            )
            del operands, made  # So that a large value is freed at its last use.
            if action.command is basic.receive and request.phase is Phase.PREPARE:
                cast(dict[str, Payload], request.values).pop(action.results[0])
        except FedcompError as error:
            error.at = error.at or action.at
            raise
        for name in plan.last_uses.get(id(action), ()):
            values.pop(name, None)
    return Reply(sent, results)


def _resolve(operand: Any, values: dict[str, Any], request: Request) -> Any:
    try:
        if isinstance(operand, Ref):
            return values[operand.id]
        if isinstance(operand, Placeholder):
            return request.values[input_id(operand.index)]
    except KeyError:
        raise ExecutionError(f"The plan uses {operand}, which this party does not have.") from None
    return operand
