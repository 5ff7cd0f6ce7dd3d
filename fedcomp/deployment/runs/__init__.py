"""Runs, which the sites drive and the server only relays. docs/security.md describes the whole.

This package knows a run as a program at each site, which takes a total and gives its next share or
its final bytes. What a study or a job is, and whether a site approves it, comes from above.
"""
