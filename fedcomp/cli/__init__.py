"""The `fedcomp` command."""
