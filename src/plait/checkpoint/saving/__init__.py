"""Writing a checkpoint. Start at `save.py`."""
