"""What every analysis and every study gives, around what its methods give."""

from __future__ import annotations

from typing import Any

import attrs

from fedcomp.analytics.encoding import inline, optional, signed_only
from fedcomp.analytics.notices import Notice


@attrs.frozen(kw_only=True)
class Sample:
    """The rows that an analysis used, and where the others went. A hidden number is None.

    `rows_excluded` failed a criterion or `where`, `rows_dropped` lack a value, and `rows_withheld`
    are at sites with fewer than their min_rows.
    """

    rows: int
    patients: int | None = optional()
    rows_excluded: int | None
    rows_dropped: int | None
    rows_withheld: int | None


@attrs.frozen(kw_only=True)
class Outcome:
    """One analysis. `sites` contributed rows, and `body` is what its method returned."""

    analysis: str
    title: str | None
    sites: list[str]
    sites_left_out: list[str]
    where: str | None = optional()
    sample: Sample = inline()
    notices: list[Notice] = attrs.field(factory=list)
    body: Any = inline()


@attrs.frozen
class Withheld:
    """Stands for an analysis that has no result. `withheld` says why.

    Its `cause` is a "rule", too few "sites", or a "failure".
    """

    withheld: str
    cause: str | None = signed_only()


@attrs.frozen
class Step:
    """A line of the flow chart: the rows that a criterion leaves, and those that it excludes.

    Criteria whose counts are hidden share a line with a neighbour, and `criteria` lists them all.
    """

    step: str
    rows: int | None
    excluded: int | None
    patients: int | None = optional()
    criteria: list[str] | None = optional()


@attrs.frozen(kw_only=True)
class StudyOutcome:
    """`notices` concern the study as a whole."""

    title: str | None
    flow: list[Step]
    analyses: dict[str, Outcome | Withheld]
    sites: list[str]
    notices: list[Notice] = attrs.field(factory=list)
