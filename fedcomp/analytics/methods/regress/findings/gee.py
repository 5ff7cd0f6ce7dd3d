"""What generalised estimating equations add to a regression."""

import attrs

from fedcomp.analytics.encoding import optional


@attrs.frozen(kw_only=True, slots=False)
class GeeFigures:
    """`gee` names the working correlation. Only an exchangeable one has a `correlation`."""

    gee: str | None = optional()
    correlation: float | None = optional()
