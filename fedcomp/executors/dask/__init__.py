"""Simulation on a Dask cluster, which docs/dask.md describes. Importing this does not load Dask."""
