"""Plait trains language models across GPUs."""
