"""The stored form of a checkpoint. See docs/checkpoint-format.md."""
