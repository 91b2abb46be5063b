"""Saving an optimizer, and the one way of loading it."""
