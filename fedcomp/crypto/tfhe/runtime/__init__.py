"""Compiles and runs integer circuits in Concrete, in a process of its own."""
