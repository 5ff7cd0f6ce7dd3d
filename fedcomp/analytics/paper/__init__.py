"""Puts the methods' documents together: as a paper, and for the analyst's own eyes."""
