"""The analyst's own fitted models: reading them, converting them, and checking the result."""
