"""Masks that cancel only in the sum of a whole cohort. docs/schemes.md gives the method.

This is the additively homomorphic stream cipher of Castelluccia, Mykletun and Tsudik (2005), with
key holders as the assisting parties of e-SeaFL (arXiv 2304.03841). It is not FHE.
"""
