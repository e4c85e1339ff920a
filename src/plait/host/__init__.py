"""This process on its machine: the cores and memory that it may use, and how it waits."""
