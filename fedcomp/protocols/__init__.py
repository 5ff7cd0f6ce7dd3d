"""What a protocol of your own is written with. docs/extending.md shows how.

fedcomp's own protocols are the modules beside this one, and are loaded when first named.
"""

from fedcomp.plans.aggregator import Aggregator
from fedcomp.plans.command import Effect, command
from fedcomp.plans.kinds import Kind, Running
from fedcomp.plans.roles import Phase, Role
from fedcomp.protocols.interface import Cost
from fedcomp.protocols.registry import register
from fedcomp.protocols.sums import SUMMANDS, TOTALS, SumProtocol

__all__ = [
    "SUMMANDS",
    "TOTALS",
    "Aggregator",
    "Cost",
    "Effect",
    "Kind",
    "Phase",
    "Role",
    "Running",
    "SumProtocol",
    "command",
    "register",
]
