"""Training jobs, which the sites run as they run a study. See docs/learning.md."""
