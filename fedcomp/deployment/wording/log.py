"""The entries of an audit log in words. To give a new event words, add a method `_on_EVENT`."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedcomp.core.errors import FedcompError
from fedcomp.core.formatting import counted
from fedcomp.deployment.parties.review import steps_of_round
from fedcomp.deployment.trust.audit import Entry
from fedcomp.deployment.trust.roster import show_fingerprint
from fedcomp.deployment.wording.views import describe_view
from fedcomp.wire import decode_plan


class LogInWords:
    """Give it a log's entries in order. A long passage that comes again is referred to by line.

    `plans` is the folder of received plans, for entries that do not list their own steps.
    """

    def __init__(self, plans: Path) -> None:
        self._plans, self._line = plans, 0
        self._first_lines: dict[tuple[Any, ...], int] = {}

    def describe(self, entry: Entry) -> list[str]:
        """A sentence, and then details. A field that has no words is quoted, so none is hidden."""
        self._line += 1
        fields = {key: value for key, value in entry.items() if key not in ("time", "previous")}
        event = str(fields.pop("event", None))
        lines, left = [f"{event}."], dict(fields)
        if in_words := getattr(self, f"_on_{event}", None):
            try:
                lines = list(in_words(left))
            except (AttributeError, KeyError, TypeError, ValueError):
                left = fields
        return [*lines, *(f"{key}: {_json(value)}" for key, value in left.items())]

    def _on_started(self, fields: Entry) -> Iterator[str]:
        yield f"Started, with the roster {show_fingerprint(fields.pop('roster'))}."
        if policy := fields.pop("policy", None):
            shown = (
                f"{key} = {_json(value)}" for key, value in policy.items() if value is not None
            )
            yield f"Policy: {', '.join(shown)}"

    def _on_registered(self, fields: Entry) -> Iterator[str]:
        data = fields.pop("data")
        yield f"Registered {counted(len(data), 'data set')}."
        yield from (f"{name} is {path}" for name, path in data.items())

    def _on_study(self, fields: Entry) -> Iterator[str]:
        kind = fields.pop("kind", "study")
        is_approved = fields.pop("is_approved", True) or kind == "job"  # No job runs unless it is.
        study = f"{'approved' if is_approved else 'unreviewed'} {kind}"
        yield f"Began the run {fields.pop('run')[:8]} of the {study} {fields.pop('study')}."
        yield f"Its sites: {', '.join(fields.pop('sites'))}"
        if data := fields.pop("data", None):
            yield f"It reads the data set {data}."

    def _on_signed(self, fields: Entry) -> Iterator[str]:
        yield f"Signed the results of the run {fields.pop('run')[:8]}, and sent only the signature."

    def _on_published(self, fields: Entry) -> Iterator[str]:
        run, size = fields.pop("run")[:8], counted(fields.pop("clear_bytes"), "byte")
        if name := fields.pop("file", None):
            yield f"Released {name} of the run {run} IN THE CLEAR ({size})."
            yield f"Its digest is {fields.pop('results')}."
            return
        yield f"Released the results of the run {run} IN THE CLEAR ({size}), signed by all."
        yield f"Their digest is {fields.pop('results')}."

    def _on_dealt(self, fields: Entry) -> Iterator[str]:
        sites = ", ".join(fields.pop("sites"))
        yield f"Sealed a secret to {sites}, to check the totals of the run {fields.pop('run')[:8]}."

    def _on_stopped(self, fields: Entry) -> Iterator[str]:
        yield "Stopped."

    def _on_accepted(self, fields: Entry) -> Iterator[str]:
        plan, number = fields.pop("plan"), fields["round"]
        yield f"Accepted {_round(fields)}, which asks {counted(fields.pop('invited'), 'site')}."
        approved = fields.pop("approved", None)
        yield f"The plan is {plan}{f', approved at {approved}' if approved else ''}."
        if study := fields.pop("study", None):
            yield f"It is the next call of the study {study}."
        for data in fields.pop("data"):
            yield from self._reading(data)
        for function, version in fields.pop("versions", {}).items():
            yield f"The source of {function} has the digest {version}."
        steps = fields.pop("steps", None)
        if line := self._seen_before("steps", plan, number):
            yield f"This site does the same steps as at line {line}."
        elif steps := steps or self._steps_in_kit(plan, number):
            yield "In this round, this site:"
            yield from (f"  {step}" for step in steps)
        else:
            del self._first_lines["steps", plan, number]
            yield "Its steps are not in this log, and the kit no longer has the plan."

    def _on_released(self, fields: Entry) -> Iterator[str]:
        encrypted, clear = fields.pop("encrypted_bytes"), fields.pop("clear_bytes")
        count, upload = fields.pop("clear_values"), fields.pop("upload")
        del fields["plan"]  # The entry that accepted the round has it.
        in_clear = "nothing in the clear"
        if count:
            in_clear = f"{counted(count, 'value')} IN THE CLEAR ({counted(clear, 'byte')})"
        protected = counted(encrypted, "encrypted byte")
        yield f"Released {protected} and {in_clear}, in {_round(fields)}."
        if encrypted:
            yield f"The upload's digest is {upload}."

    def _on_described(self, fields: Entry) -> Iterator[str]:
        yield "Released names from a table, IN THE CLEAR."
        for data in fields.pop("data"):
            yield from self._reading(data)
        columns = json.loads(fields.pop("names"))["columns"]
        yield "The server was told:" if columns else "The server was told of no columns."
        for column in columns or ():
            details = (f"{key} {_json(value)}" for key, value in column.items() if key != "name")
            yield f"  {column['name']}: {', '.join(details)}"

    def _on_declined(self, fields: Entry) -> Iterator[str]:
        yield f"Declined {_round(fields)}, for this reason:"
        yield from fields.pop("reason").split("\n")

    def _on_warned(self, fields: Entry) -> Iterator[str]:
        about = f" about {fields.pop('data')}" if "data" in fields else ""
        yield f"Warned the operator{about}: {fields.pop('warning')}"

    def _on_opened(self, fields: Entry) -> Iterator[str]:
        sites, scheme = fields.pop("sites"), fields.pop("scheme")
        yield (
            f"Opened the aggregate {fields.pop('aggregate')} ({scheme}) over "
            f"{counted(len(sites), 'site')}, in {_round(fields)}."
        )
        yield f"The plan is {fields.pop('plan')}."
        if step := fields.pop("step", None):
            yield f"This key holder {step}."
        yield from (f"{site} signed for the upload {digest}." for site, digest in sites.items())

    def _reading(self, data: Entry) -> Iterator[str]:
        name, view = data["name"], data["view"]
        if "/" in name:
            call, _, slot = name.partition("/")
            yield f"It reads result {slot} of call {call}, which this site kept."
        elif not view:
            yield f"It reads the data set {name}, with all its rows."
        elif line := self._seen_before("view", view):
            yield f"It reads the data set {name}, in the same way as at line {line}."
        else:
            yield f"It reads the data set {name}:"
            yield from (f"  {line}" for line in describe_view(view))

    def _seen_before(self, *key: Any) -> int | None:
        line = self._first_lines.get(key)
        self._first_lines.setdefault(key, self._line)
        return line

    def _steps_in_kit(self, fingerprint: str, number: int) -> list[str]:
        with contextlib.suppress(OSError, FedcompError):
            if re.fullmatch("[0-9a-f]{64}", fingerprint):
                plan = decode_plan((self._plans / f"{fingerprint}.plan").read_bytes())
                if plan.digest.hex() == fingerprint:
                    return steps_of_round(plan, number)
        return []


def _round(fields: Entry) -> str:
    call, number, run = fields.pop("call"), fields.pop("round"), fields.pop("run", None)
    if run:
        return f"{f'round {number} of call {call}' if call else 'a step'}, in the run {run[:8]}"
    return f"round {number} of call {call}" if call else "a request for a table's names"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
