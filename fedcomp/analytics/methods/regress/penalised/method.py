"""One way of fitting."""

import attrs

from fedcomp.analytics.methods.regress.ordinary import Ordinary


@attrs.frozen(kw_only=True, slots=False)
class Penalised(Ordinary):
    pass
