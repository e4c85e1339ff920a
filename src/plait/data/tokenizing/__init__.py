"""From rows to a corpus of tokens and labels, on all cores. Start at `ingest.py`."""
