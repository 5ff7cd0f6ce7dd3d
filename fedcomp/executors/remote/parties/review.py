"""Keeps the plans that a site receives, and says in words what one would do there."""

from __future__ import annotations

import os
import re
import threading
import time
from pathlib import Path

from fedcomp.compiler.chains import MapSpec, SumSpec
from fedcomp.compiler.plan import Action, Plan, Role
from fedcomp.core.errors import FedcompError, InvalidValueError, PrivacyError
from fedcomp.core.formatting import printable
from fedcomp.executors.remote.parties import vetting
from fedcomp.executors.remote.trust import files
from fedcomp.executors.remote.trust.kit import PLANS, Kit
from fedcomp.executors.remote.trust.policy import SitePolicy
from fedcomp.local.program import Program
from fedcomp.local.python import PythonProgram
from fedcomp.local.tensor import TensorProgram
from fedcomp.local.tensorflow import GraphProgram
from fedcomp.wire import decode_plan

_KEPT_PLANS, _KEPT_BYTES = 1000, 2**28
_keeping = threading.Lock()


def keep_plan(kit: Kit, plan: Plan, encoded: bytes) -> None:
    """The oldest go first, so that a server cannot fill the disk with plans."""
    path = kit.folder / PLANS / f"{plan.digest.hex()}.plan"
    with _keeping:
        path.parent.mkdir(exist_ok=True)
        if is_new := not path.exists():
            files.write_file(path, encoded, files.PRIVATE)
        os.utime(path, ns=(time.time_ns(),) * 2)  # A file system's own clock is coarser.
        total = 0
        for index, kept in enumerate(kept_plans(kit) if is_new else ()):
            total += kept.stat().st_size
            if kept != path and (index >= _KEPT_PLANS or total > _KEPT_BYTES):
                kept.unlink(missing_ok=True)


def kept_plans(kit: Kit) -> list[Path]:
    """The newest first."""
    return sorted((kit.folder / PLANS).glob("*.plan"), key=lambda p: -p.stat().st_mtime_ns)


def find_plan(kit: Kit, name: str) -> Plan:
    """`name` is "last", the start of a received plan's fingerprint, or a file."""
    kept = kept_plans(kit)
    if name == "last":
        found = kept[:1]
    elif re.fullmatch(r"[0-9a-fA-F]{4,64}", name):
        found = [path for path in kept if path.stem.startswith(name.lower())]
    else:
        found = [Path(name)]
    if len(found) != 1:
        listed = "".join(f"\n  {path.stem}" for path in (found or kept)[:10])
        raise InvalidValueError(
            f"{len(found) or 'No'} plans in {kit.folder / PLANS} match {name!r}.{listed}"
        )
    return decode_plan(found[0].read_bytes()).views[Role.CLIENT]


def describe_plan(plan: Plan, policy: SitePolicy) -> str:
    try:
        vetting.check_site_plan(plan, policy)
        verdict = "The policy accepts it."
    except FedcompError as error:
        verdict = printable(f"The policy refuses it: {error.message}")
    try:
        sent = {id(action): kind for _, action, kind in vetting.sends(plan, Role.CLIENT)}
    except PrivacyError:
        sent = {}
    lines = [f"Plan {plan.digest.hex()}", verdict, f"Its min_clients is {plan.min_clients}."]
    last = None
    for number, _, action in plan.actions():
        if text := _describe_action(action, sent.get(id(action))):
            lines += [f"\nRound {number}"] * (number != last)
            lines.append(f"  {printable(text)}")
            last = number
    lines += ["\nEvery step", *(f"  {printable(str(action))}" for _, _, action in plan.actions())]
    within = [a.target.spec for _, _, a in plan.actions() if isinstance(a.target, MapSpec)]
    circuits = [program for spec in within for program in (spec.each, spec.after) if program]
    for program in dict.fromkeys([*plan.programs, *circuits]):
        if isinstance(program, TensorProgram):
            lines += [f"\nProgram {printable(program.name)}"]
            lines += [f"  {printable(line)}" for line in program.pretty().split("\n")]
    return "\n".join(lines)


def _describe_action(action: Action, sent: str | None) -> str | None:
    target = action.target
    match action.command:
        case "load":
            return f"reads {target} from the data set or result that the server names"
        case "receive":
            return f"receives from the server: {target}"
        case "run" if isinstance(target, Program):
            return f"runs {', '.join(dict.fromkeys(map(_describe_program, target.walk())))}"
        case "encrypt_sum" if isinstance(target, SumSpec):
            types = ", ".join(str(field.type) for field in target.fields)
            return f"encrypts {types} for a sum, under the key holder's public key"
        case "encrypt_for_circuit" if isinstance(target, MapSpec):
            own = ", ".join(str(o.type) for o in target.spec.each_operands if o.role == "client")
            return f"encrypts {own} for a map at the server, under a key that every site holds"
        case "send" if sent == vetting.UPLOAD:
            return "sends that ciphertext to the server"
        case "send":
            return f"sends {target} to the server{' IN THE CLEAR' * (sent is not None)}"
        case "store":
            return f"keeps {target} here, for later calls"
    return None


def _describe_program(program: Program) -> str:
    """Only a Python function's name means anything; the others are the analyst's labels."""
    if isinstance(program, PythonProgram):
        return f"the Python function {program.import_name}"
    if isinstance(program, GraphProgram):
        return f"a TensorFlow graph labelled {program.name!r}"
    return f"tensor operations labelled {program.name!r}"
