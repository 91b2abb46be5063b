"""The optimizer that users hold, and its step."""
