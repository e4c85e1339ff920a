"""A GPU's fast paths, and the self-checks that decide which of them a run takes."""
