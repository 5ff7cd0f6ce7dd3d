"""`regress`: the ordinary fit, under each other way of fitting.

A way of fitting is a folder. Its class adds options, and passes on to `super()` when they are not
given. The first in line may run those after it many times, as imputation does.
"""

import attrs

from fedcomp.analytics.methods.regress.gee.method import Gee
from fedcomp.analytics.methods.regress.imputed.method import Imputed
from fedcomp.analytics.methods.regress.mixed.method import Mixed
from fedcomp.analytics.methods.regress.penalised.method import Penalised


@attrs.frozen(kw_only=True)
class Regress(Imputed, Penalised, Gee, Mixed):
    pass
