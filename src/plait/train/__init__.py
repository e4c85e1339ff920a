"""A training run: its preflight, loop and step."""
