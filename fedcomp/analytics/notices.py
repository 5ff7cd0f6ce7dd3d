"""What a reader of a result must know, and why an analysis may have none."""

from __future__ import annotations

import attrs

from fedcomp.analytics.encoding import optional
from fedcomp.core.errors import InvalidValueError

# What the rules on disclosure changed or hid. A paper lists these.
RULE = "rule"
# What bears on how the figures are to be read, such as a term that was left out.
METHOD = "method"
# A doubt about the data. It is for the analyst, and stays out of a paper.
DOUBT = "doubt"


@attrs.frozen
class Notice:
    """`text` says what was found, and `advice` what the analyst can do about it.

    Where sites stand out, `subject` says in what.
    """

    kind: str
    text: str
    advice: str = optional("")
    column: str | None = optional()
    subject: str | None = optional()

    def __str__(self) -> str:
        return f"{self.text} {self.advice}".strip()


class WithheldError(InvalidValueError):
    """The rules on disclosure keep a whole analysis from being published."""
