"""Gradient release: updating weights inside the backward pass, and freeing their gradients."""
