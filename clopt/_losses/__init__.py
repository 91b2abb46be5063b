"""Losses that compute their gradient in the same pass."""
