"""The sharded AdamW update, the loss scale and the learning rate."""
