"""Minima and maxima, found by encrypted sums alone. docs/schemes.md gives the method."""

from fedcomp.compiler.extremes.rewrite import search_for_extremes
from fedcomp.compiler.extremes.searches import Search, searches_in

__all__ = ["Search", "search_for_extremes", "searches_in"]
