"""Starting a job's ranks, and joining them."""
