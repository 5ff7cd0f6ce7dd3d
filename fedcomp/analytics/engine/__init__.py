"""Runs a study's methods side by side, and publishes what the rules allow."""
