"""Declaring kernels, sharing tensors out among launches, and plans that replay."""
