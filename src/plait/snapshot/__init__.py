"""Saving off the training path: snapshots in RAM, and the saver processes that take them and write them to disk."""
