"""Hugging Face models: reading the one that a run starts from, and exporting the trained one."""
