"""Checking a layout against transformers, with a shrunken model, and the fast paths of the user's cards."""
