"""The Triton forms of the functions marked `with_triton`, whose PyTorch forms say what each computes.

Widths are compiled in and row counts are not, so a run compiles each kernel once. No block size is chosen by timing and
no sum uses atomics, so the same input always gives the same bits. Offsets are 64-bit: a tensor may pass 2^31 elements.
"""
