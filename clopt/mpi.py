"""Data-parallel training with mpi4py."""

from clopt._mpi import average_grads

__all__ = ["average_grads"]
