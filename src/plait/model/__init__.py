"""The decoder, its families and its kernels."""
