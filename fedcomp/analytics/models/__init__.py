"""Formulas, Newton's method, and one file for each family of models."""
