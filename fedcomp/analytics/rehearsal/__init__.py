"""Tries a study on files that are made up from its study file alone."""
