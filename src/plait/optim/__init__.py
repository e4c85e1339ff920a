"""Flat buffers, overlapped reduction and the sharded AdamW update."""
