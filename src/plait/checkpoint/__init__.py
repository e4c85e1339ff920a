"""Saving and loading training state, free of any layout."""
