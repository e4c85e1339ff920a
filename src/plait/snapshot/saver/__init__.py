"""The saver: each rank's second process, which takes its snapshots and writes them to disk."""
