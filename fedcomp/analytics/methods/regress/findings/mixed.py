"""What random effects add to a regression."""

import attrs

from fedcomp.analytics.encoding import optional

REML, QUADRATURE, LAPLACE = "REML", "quadrature", "Laplace"


@attrs.frozen
class Slope:
    """`correlations` are with the intercept and the earlier slopes. An SD of zero has none."""

    sd: float | None
    correlations: dict[str, float | None]


@attrs.frozen(kw_only=True)
class Variation:
    """How some groups differ. `sd` is that of their intercepts."""

    groups: int
    sd: float | None
    slopes: dict[str, Slope] | None = optional()
    icc: float | None
    on_boundary: bool | None


@attrs.frozen(kw_only=True, slots=False)
class MixedFigures:
    random: dict[str, Variation] | None = optional()
    estimation: str | None = optional()
