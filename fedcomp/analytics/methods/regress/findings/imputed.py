"""What multiple imputation adds to a regression."""

from __future__ import annotations

import attrs

from fedcomp.analytics.encoding import optional

LINEAR, LOCAL_RESIDUALS = "linear", "linear, with local residuals"
LOGISTIC, MULTINOMIAL = "logistic", "multinomial"


@attrs.frozen(kw_only=True)
class ImputedColumn:
    """`rows` lacked it. One that is `per_cluster` got one value for all the rows of a cluster."""

    label: str
    rows: int | None
    model: str
    per_cluster: bool = optional(False)


@attrs.frozen(kw_only=True)
class Imputation:
    """`auxiliary` has labels by name. The models had intercepts for the sites or the `clusters`."""

    cycles: int
    columns: dict[str, ImputedColumn]
    complete_rows: int | None
    auxiliary: dict[str, str]
    by_site: bool
    clusters: str | None


@attrs.frozen(kw_only=True, slots=False)
class ImputedFigures:
    """There are no `imputations` if no value was missing."""

    imputations: int | None = optional()
    imputation: Imputation | None = optional()
