"""Types, values, bounds and errors: the vocabulary that every other package shares."""
