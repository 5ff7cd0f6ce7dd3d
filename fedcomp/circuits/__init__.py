"""One compiled circuit as an object, for parties that carry its bytes themselves.

docs/extending.md documents these names.
"""

from fedcomp.circuits.halves import Client, Keys, Server, generate_keys
from fedcomp.circuits.simulation import simulate_unencrypted

__all__ = ["Client", "Keys", "Server", "generate_keys", "simulate_unencrypted"]
