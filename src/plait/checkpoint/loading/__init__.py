"""Reading a checkpoint. Start at `resume.py`."""
