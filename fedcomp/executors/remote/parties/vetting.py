"""A party's own check of a plan. It takes no word of the server or its compiler for anything.

Each value gets a kind from the command that made it, and each command takes only certain kinds.
So a key cannot reach a program, and only what an encrypt command made counts as encrypted.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import attrs

from fedcomp.compiler.chains import MapSpec, SumSpec
from fedcomp.compiler.plan import Action, Operand, Placeholder, Plan, Ref, Role, slots
from fedcomp.core.errors import PrivacyError
from fedcomp.core.types import FederatedType, Type
from fedcomp.executors.protocol import Bundle, Payload, input_id
from fedcomp.executors.remote.trust.policy import SitePolicy
from fedcomp.executors.remote.trust.scope import has_circuit
from fedcomp.local.program import Program
from fedcomp.local.python import PythonProgram
from fedcomp.local.tensorflow import check_operations

CLEAR, UPLOAD = "a value in the clear", "its own ciphertext"
_INPUT, _SUM_KEY, _CIRCUIT_KEY = "an input", "a sum's secret key", "a circuit's secret key"
_PUBLIC, _SEALED, _MASKED = "a public key of its own", "a message that it sealed", "a masked sum"

OPENINGS = ("open_sum", "open_circuit")


def _received(kind: str) -> str:
    """Set apart, so that a plan cannot name a received value as one of the kinds above."""
    return f"a received {kind!r}"


@attrs.frozen
class _Rule:
    """Operands are of the kinds in `takes`, and then any number of `rest`."""

    target: type
    takes: tuple[str, ...]
    rest: str | None = None
    gives: tuple[str, ...] | str = CLEAR


_BOX = (_received("sealed"), _received("sealed"))
_RULES: Mapping[Role, Mapping[str, _Rule]] = {
    Role.CLIENT: {
        "load": _Rule(Type, (_INPUT,)),
        "store": _Rule(Type, (), CLEAR, ()),
        "run": _Rule(Program, (), CLEAR),
        "encrypt_sum": _Rule(SumSpec, (_received("public key"),), CLEAR, (UPLOAD,)),
        "unseal_sum": _Rule(SumSpec, _BOX, None, (_MASKED,)),
        "unmask": _Rule(SumSpec, (_MASKED, _received("mask seed"))),
        "unseal_circuit_key": _Rule(MapSpec, _BOX, None, (_CIRCUIT_KEY,)),
        "encrypt_for_circuit": _Rule(MapSpec, (_CIRCUIT_KEY,), CLEAR, (UPLOAD,)),
        "decrypt_at_client": _Rule(MapSpec, (_CIRCUIT_KEY, _received("ciphertext"))),
    },
    Role.KEYHOLDER: {
        "make_sum_key": _Rule(SumSpec, (), None, (_SUM_KEY, _PUBLIC)),
        "open_sum": _Rule(SumSpec, (_SUM_KEY, _received("ciphertext")), None, (_MASKED,)),
        "seal_sum": _Rule(SumSpec, (_MASKED,), None, (_SEALED, _SEALED)),
        "make_circuit_key": _Rule(
            MapSpec, (_received("key id"),), None, (_CIRCUIT_KEY, _PUBLIC, _SEALED, _SEALED)
        ),
        "open_circuit": _Rule(MapSpec, (_CIRCUIT_KEY, _received("ciphertext"))),
    },
}


def sends(plan: Plan, role: Role) -> Iterator[tuple[int, Action, str]]:
    """Yields each `send` with its round and the kind that it carries. Raises on a misused value."""
    kinds: dict[str, str] = {}
    specs: dict[str, object] = {}

    def kind_of(operand: Operand) -> str:
        if isinstance(operand, Ref):
            return kinds.get(operand.id, "a value that it does not have")
        return _INPUT if isinstance(operand, Placeholder) else CLEAR

    for number, phase, action in plan.actions():
        name, given = action.command, [kind_of(operand) for operand in action.args]
        if phase.role is not role:
            raise PrivacyError(f"The plan holds steps of the {phase.role.value}.")
        if any(not isinstance(value, (str, int)) for _, value in action.kwargs):
            raise PrivacyError(f"The plan passes a value to {name!r} by keyword.")
        gives: tuple[str, ...] | str
        if name == "send" and len(given) == 1:
            yield number, action, given[0]
            gives = ("a value that it sent",)
        elif name == "receive" and not given:
            gives = (CLEAR if isinstance(action.target, Type) else _received(str(action.target)),)
        elif rule := _RULES[role].get(name):
            _check_operands(action, rule, given)
            gives = rule.gives
            if rule.takes[:1] in ((_SUM_KEY,), (_CIRCUIT_KEY,)):
                key = action.args[0]
                if not isinstance(key, Ref) or specs[key.id] != action.target:
                    raise PrivacyError(f"The plan gives {name} the key of another aggregate.")
        else:
            raise PrivacyError(f"The plan has a command that a {role.value} never runs: {name!r}.")
        results = (gives,) * len(action.results) if isinstance(gives, str) else gives
        if len(results) != len(action.results):
            raise PrivacyError(f"The plan expects other results of {name} than it gives.")
        for result, kind in zip(action.results, results, strict=True):
            if result in kinds:
                raise PrivacyError(f"The plan defines {result!r} twice.")
            kinds[result], specs[result] = kind, action.target


def _check_operands(action: Action, rule: _Rule, given: list[str]) -> None:
    if not isinstance(action.target, rule.target) or len(given) < len(rule.takes):
        raise PrivacyError(f"The plan's {action.command} lacks what it works with.")
    for index, kind in enumerate(given):
        if kind != (rule.takes[index] if index < len(rule.takes) else rule.rest):
            raise PrivacyError(f"The plan gives {action.command} {kind}, which it must not have.")


def python_functions(plan: Plan) -> list[str]:
    return sorted({p.import_name for p in plan.programs if isinstance(p, PythonProgram)})


def check_site_plan(plan: Plan, policy: SitePolicy) -> None:
    """Raises PrivacyError unless the site may run `plan`. Imports and runs nothing of it."""
    sent = {kind for _, _, kind in sends(plan, Role.CLIENT)}
    if other := sent - {CLEAR, UPLOAD}:
        raise PrivacyError(f"The plan would have the site send {min(other)}.")
    if CLEAR in sent and not policy.allow_clear:
        raise PrivacyError("The plan would send values in the clear, and allow_clear is false.")
    if has_circuit(plan) and not policy.encrypted_maps:
        raise PrivacyError("The plan has an encrypted map, and encrypted_maps is false.")
    if policy.allow_clear and "decrypt_at_client" in plan.commands:
        # Whatever this plan sends: a later one could send what it stores.
        raise PrivacyError(
            "The plan has this site decrypt under a key that every site uses, and allow_clear is "
            "true, so the server could have it pass on another site's value."
        )
    if sent and max(plan.min_clients, 1) < policy.min_clients:
        raise PrivacyError(
            f"The plan's min_clients is {max(plan.min_clients, 1)}, and this site's is "
            f"{policy.min_clients}."
        )
    for name in python_functions(plan):
        if name not in policy.python_functions:
            raise PrivacyError(f"The plan calls {name!r}, which is not in python_functions.")
    if policy.approved_plans is not None and plan.digest.hex() not in policy.approved_plans:
        raise PrivacyError(f"The plan {plan.digest.hex()} is not in approved_plans.")
    for _, _, action in plan.actions():  # Last, since it loads TensorFlow.
        if isinstance(action.target, Program):
            check_operations(action.target)


def check_arguments(plan: Plan, values: Mapping[str, Payload]) -> None:
    """Zeros for every site but one would turn an approved sum into that site's value."""
    shared = {
        input_id(index)
        for index, slot in enumerate(slots(plan.parameter))
        if isinstance(slot, FederatedType) and slot.all_equal
    }
    if any(isinstance(value, Bundle) and name not in shared for name, value in values.items()):
        raise PrivacyError("The server sent a value of its own in place of this site's data.")


def check_keyholder_plan(plan: Plan) -> None:
    sent = {kind for _, _, kind in sends(plan, Role.KEYHOLDER)}
    if other := sent - {CLEAR, _PUBLIC, _SEALED, _MASKED}:
        raise PrivacyError(f"The plan would have the key holder send {min(other)}.")
    opened: set[object] = set()
    for _, _, action in plan.actions():
        if action.command == "open_circuit" and action.target.spec.sum_dtypes is None:
            raise PrivacyError("The plan would open one site's result, which no sum hides.")
        if action.command in OPENINGS:
            if (aggregate := dict(action.kwargs).get("aggregate")) in opened:
                raise PrivacyError(f"The plan would open {aggregate!r} twice.")
            opened.add(aggregate)
