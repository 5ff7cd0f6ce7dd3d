"""A protocol from outside fedcomp that can hide a sum from the server, and claims no masks."""

from fedcomp.protocols.masked_sum import PROTOCOL


class Unmasked(type(PROTOCOL)):
    name = title = "unmasked"
    can_mask = False
