"""Encodings around SEAL, Concrete and `cryptography`. Knows nothing of placements."""
