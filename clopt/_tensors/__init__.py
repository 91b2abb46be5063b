"""Describing arrays: their layout, where kernels find them, and whether they have changed."""
