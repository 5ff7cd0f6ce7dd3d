"""The passes that insert and check encryption, and the plans that they end in."""
