"""The commonest strings over all clients, from one encrypted sum. See docs/language.md."""

from fedcomp.analytics.heavy_hitters import iblt

__all__ = ["iblt"]
