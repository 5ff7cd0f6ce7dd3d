"""The levels of an outcome that has several, as a model takes them."""

from __future__ import annotations

import itertools

from fedcomp.analytics.models.model import Model
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.notices import METHOD, WithheldError
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.moments import CODES
from fedcomp.analytics.queries.steps import Steps, ask
from fedcomp.analytics.study.variables import MAX_GROUPS
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Node, call


def outcome_levels(setting: Setting, model: Model) -> Steps[tuple[Node, dict[str, Count]]]:
    """Each row's place among the levels that have rows, the reference first, and their counts."""
    label = model.label
    names = label.levels or [*map(str, range(CODES))]
    conditions = [call("==", label.node, code) for code in range(len(names))]
    [sizes] = yield from ask(Counts(setting.patients, conditions))
    if sum(sizes) != setting.size:
        if label.levels:
            raise label.unnamed_level_error()
        raise InvalidValueError(
            f"The outcome {label.name} has other values than the whole numbers from 0 to "
            f"{CODES - 1}. List its `levels` in a schema, or group it with cut()."
        )
    codes = [code for code, size in enumerate(sizes) if size]
    if len(codes) > MAX_GROUPS:
        raise InvalidValueError(f"The outcome {label.name} has more than {MAX_GROUPS} levels.")
    if any(map(setting.limits.is_thin, sizes)):
        raise WithheldError(
            f"A level of the outcome has {setting.limits.few}, whom the model would describe. Join "
            "it to another, with cut() or in its `levels`."
        )
    for name, size in zip(label.levels or (), sizes, strict=False):
        if not size:
            text = f"{label.name}={name} is left out: no complete row has it."
            setting.note(METHOD, text, column=label.name)
    is_ordered = any(family.is_ordered for family in model.families)
    if (given := model.outcome_reference or label.rule.reference) and not is_ordered:
        reference = label.level(given) if label.levels else given
        if reference not in (names[code] for code in codes):
            raise InvalidValueError(f"No complete row has the reference {label.name}={given}.")
        codes.sort(key=lambda code: names[code] != reference)
    pairs = itertools.chain(*((code, place) for place, code in enumerate(codes)))
    # Rows outside the analysis can have any other value.
    value = call("only_if", label.node, call("in", label.node, *codes))
    return call("recode", value, *pairs), {names[code]: sizes[code] for code in codes}
