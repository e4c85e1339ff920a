"""From a chat's messages to its text and the trained parts of that. Start at `template.py`."""
