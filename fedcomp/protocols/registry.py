"""Finds protocols by name. This is the one place outside a scheme's own code that names it."""

from __future__ import annotations

import importlib
import re
from typing import Any

from fedcomp.core.errors import FormatError, InvalidValueError, TypeMismatchError
from fedcomp.core.extras import require_seal
from fedcomp.plans import basic
from fedcomp.plans.command import Command, Spec
from fedcomp.protocols.clear import CLEAR
from fedcomp.protocols.interface import EncryptedProtocol
from fedcomp.protocols.sums import SumProtocol

DEFAULT_FOR_SUMS = "bfv"
DEFAULT_FOR_MAPS = "tfhe"
SEPARABLE = "separable"
SELECT = "select"
# Plans of format version 1 do not name their protocols.
OF_VERSION_1 = {"sums": "bfv", "maps": "tfhe"}

# Each module has a PROTOCOL. It is imported when first named, since its library may be missing.
_FOR_SUMS = {"bfv": "fedcomp.protocols.bfv_sum", "masks": "fedcomp.protocols.masked_sum"}
BUILT_IN = {
    **_FOR_SUMS,
    "tfhe": "fedcomp.protocols.tfhe_map",
    SEPARABLE: "fedcomp.protocols.separable_map",
    SELECT: "fedcomp.protocols.private_select",
}
_SHOW_THE_KEYS = 'Show the server the keys instead, with allow_clear=["federated_select"].'
_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}")
_registered: dict[str, SumProtocol] = {}


def register(protocol: SumProtocol) -> SumProtocol:
    """Lets `Encryption(sums=protocol.name)` choose it. A site needs it in its policy too."""
    if not isinstance(protocol, SumProtocol):
        raise TypeMismatchError(f"register takes an instance of a SumProtocol, not {protocol!r}.")
    for needed in ("name", "title", "commands", "trust"):
        if not hasattr(protocol, needed):
            raise TypeMismatchError(f"{type(protocol).__name__} has no `{needed}`.")
    name = protocol.name
    if not _NAME.fullmatch(name) or name in (*BUILT_IN, CLEAR.name):
        raise InvalidValueError(
            f"A protocol cannot be named {name!r}. A name has lower-case letters, digits and "
            "underscores, and is not one of fedcomp's own."
        )
    # The same class may come again, from a notebook's cell or a script that is also imported.
    if type(_registered.get(name, protocol)).__name__ != type(protocol).__name__:
        raise InvalidValueError(f"Another protocol is named {name!r} already.")
    if len({command.name for command in protocol.commands}) != len(protocol.commands):
        raise InvalidValueError(f"Two commands of {name} have the same name.")
    _registered[name] = protocol
    return protocol


def protocol_named(name: str) -> EncryptedProtocol:
    if name in ("bfv", SEPARABLE):
        require_seal()
    elif name == SELECT:
        require_seal("An encrypted federated_select needs", _SHOW_THE_KEYS)
    if name in BUILT_IN:
        found: EncryptedProtocol = importlib.import_module(BUILT_IN[name]).PROTOCOL
        return found
    if name not in _registered:
        raise InvalidValueError(
            f"No protocol named {name[:40]!r} is registered here. Import the module that defines "
            "it, or at a site or key holder, list it under `protocols` in the policy."
        )
    return _registered[name]


def sum_protocol_names() -> list[str]:
    return [*_FOR_SUMS, *_registered]


def command_named(name: str, target: Any) -> Command:
    """A command that works with a Spec is looked up in that Spec's protocol."""
    of_protocol = target.protocol.commands if isinstance(target, Spec) else ()
    for command in (*of_protocol, *basic.COMMANDS, *CLEAR.commands):
        if command.name == name:
            return command
    raise FormatError(f"There is no such command as {name[:40]!r} for a {type(target).__name__}.")
