"""A training run: its settings, launch, step and records."""
