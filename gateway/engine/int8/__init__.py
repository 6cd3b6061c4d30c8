"""Kernels for int8 and int4 weights on a CPU, compiled by numba. Import them late, since numba is slow to load.

In all of them a row's result does not depend on the other rows, even in its last bit. Rounding the inputs would
otherwise blow such differences up, and a seed would not repeat its reply.
"""
