"""A training run: preflight.py comes before the ranks start, and then each runs loop.py around step.py."""
