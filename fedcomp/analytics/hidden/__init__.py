"""Analyses that keep a threshold or a model at the server, and so cannot be sent to the sites."""
