"""Devices, their limits, and the way from a template to a compiled program."""
