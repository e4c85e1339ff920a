"""Checking a layout against transformers, with a shrunken model on the CPU."""
