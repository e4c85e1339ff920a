"""The decoder and its families."""
