"""Table 1, regression and counts over sites' tables, from encrypted sums. See docs/analytics.md."""

from fedcomp.analytics.result import Result
from fedcomp.analytics.study import Study

__all__ = ["Result", "Study"]
