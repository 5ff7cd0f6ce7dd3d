"""A study file, and what the names and expressions in it mean."""
