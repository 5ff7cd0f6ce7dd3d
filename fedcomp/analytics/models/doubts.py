"""Signs that a column holds codes among its numbers."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping

from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.notices import DOUBT
from fedcomp.analytics.queries.moments import CODES, Profile
from fedcomp.analytics.queries.search import quantiles
from fedcomp.analytics.queries.steps import Steps, together
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Node
from fedcomp.expressions.sources import EVERYONE

# A standard deviation of so many interquartile ranges comes from a few wild values.
_EXTREME = 1000


def of_zeros(setting: Setting, name: str, profile: Profile) -> None:
    """Notes a spike at zero, beside values that are otherwise far from it."""
    count, zeros = profile.count, int(profile.codes[0])
    others = count - zeros
    if zeros < max(2, count / 100) or others < 10 or profile.is_coded or profile.negatives:
        return
    mean = profile.mean * count / others
    squares = (count - 1) * profile.std * profile.std + count * profile.mean * profile.mean
    variance = squares / others - mean * mean
    # On a short scale, such as a grade of 0, 0.5 or 1, zero is seldom far from the rest.
    gap = 4 if mean < CODES else 2.5
    if 0 < gap * math.sqrt(max(variance - 1e-9 * mean * mean, 0)) < mean:
        key = name if re.fullmatch(r"[\w-]+", name, re.A) else json.dumps(name)
        setting.note(
            DOUBT,
            f"{name} has a suspicious spike at zero: some values are 0, far below the rest.",
            f"If 0 means not measured, the results are wrong: put missing = [0] under "
            f"[columns.{key}] in a schema.",
            name,
        )


def refuse_extremes(setting: Setting, suspects: Mapping[str, tuple[Node, Profile]]) -> Steps[None]:
    """Beside a wild value the others are lost in rounding, which mimics separation."""

    def check(name: str, node: Node, profile: Profile) -> Steps[None]:
        found = yield from quantiles(
            setting.patients,
            node,
            EVERYONE,
            profile,
            (0.25, 0.75),
            tolerance=0.1,
            digits=None,
            rows_apart=setting.limits.bin_size,
        )
        if 0 < _EXTREME * (found.values[1] - found.values[0]) < profile.std:
            raise InvalidValueError(
                f"{name} has values so far from the rest that the model cannot be fitted. If they "
                "are codes, list them under its `missing` in a schema. To find their lines, give "
                "it `bounds`."
            )

    yield from together(check(name, *own) for name, own in suspects.items() if not own[1].is_coded)
