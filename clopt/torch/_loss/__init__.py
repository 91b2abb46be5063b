"""The losses under autograd."""
