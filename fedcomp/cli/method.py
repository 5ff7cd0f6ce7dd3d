"""`fedcomp stats`, `regress` and the like. A command's flags are its method's fields."""

from __future__ import annotations

import argparse
from typing import Any

import attrs

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.registry import method_class
from fedcomp.cli.analysis import add_common_arguments, names, run_analysis
from fedcomp.core.errors import InvalidValueError


def _numbers(text: str, between: str = ",") -> list[float]:
    try:
        return [float(part) for part in text.split(between)]
    except ValueError:
        wanted = f"numbers with {between!r} between"
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}") from None


def _pair(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected COLUMN=VALUE, not {text!r}")
    return name, value


def _number_pair(text: str) -> tuple[str, float]:
    name, value = _pair(text)
    return name, _numbers(value, "\0")[0]


_READERS: dict[str, dict[str, Any]] = {
    options.TEXT: {},
    options.NAMES: {"type": names, "action": "extend"},
    options.NUMBER: {"type": float},
    options.NUMBERS: {"type": _numbers, "action": "extend"},
    options.RANGE: {"type": lambda text: _numbers(text, ":")},
    options.PAIRS: {"type": _pair, "action": "append"},
    options.NUMBER_PAIRS: {"type": _number_pair, "action": "append"},
}


def _flagged(kind: str) -> dict[str, options.Option]:
    found = {field.name: options.option_of(field) for field in attrs.fields(method_class(kind))}
    return {name: option for name, option in found.items() if option.help}


def add_arguments(parser: argparse.ArgumentParser, kind: str) -> None:
    fields = attrs.fields_dict(method_class(kind))
    for name, option in _flagged(kind).items():
        flag = name.replace("_", "-")
        if option.form == options.SWITCH:
            is_on = fields[name].default
            flag = f"no-{flag}" if is_on else flag
            how: dict[str, Any] = {"action": "store_const", "const": not is_on}
        else:
            choices = option.choices and [*option.choices()]
            how = {"metavar": option.metavar, "required": option.required, "choices": choices}
            how |= _READERS[option.form]
        parser.add_argument(f"--{flag}", dest=name, help=option.help, **how)
    add_common_arguments(parser, trains=kind == "boost")


def run(arguments: argparse.Namespace) -> None:
    kind, given = method_class(arguments.command), dict[str, Any]()
    for name, option in _flagged(arguments.command).items():
        if (value := getattr(arguments, name)) is not None:
            is_table = option.form in (options.PAIRS, options.NUMBER_PAIRS)
            given[name] = dict(value) if is_table else value
    if arguments.report:
        given |= kind.for_a_report
    try:
        method = kind(**given)
    except InvalidValueError as error:
        arguments.usage_error(error.message)
    run_analysis(arguments, lambda study: study.analyse(method))
