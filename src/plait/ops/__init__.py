"""The operations that models are built from, with their backward passes, kernels and self-checks."""
