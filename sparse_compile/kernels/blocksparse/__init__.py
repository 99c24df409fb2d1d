"""Triton kernels on the kept blocks of a layout."""
