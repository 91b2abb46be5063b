"""The command `clopt`."""
